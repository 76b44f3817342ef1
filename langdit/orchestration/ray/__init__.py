"""The only code that imports Ray.

`launcher` starts `scheduler` in a process of its own, which starts or joins a `cluster`. There a Tuner takes attempts
from the queue and makes each a `trial`. Each `trial_worker`, which `ray_train` starts for a GPU or for several
workers, posts its outcome in `kv_store`. Meanwhile `reporting` sends their heartbeats to the `watchdog`.
"""
