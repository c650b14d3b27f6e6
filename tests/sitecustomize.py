"""Python runs this in each process that the tests start. It saves a quarter of a short job's time.

Importing torch makes a million objects. The garbage collector would go through them many times, and again at the end.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
