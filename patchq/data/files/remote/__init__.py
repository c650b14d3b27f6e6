"""Files in object storage and on web servers. fsspec is imported only when the first request is made."""
