"""A volume in, patches out: where to crop, cropping, augmentation."""
