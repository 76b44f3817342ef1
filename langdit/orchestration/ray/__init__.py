"""The only code that imports Ray.

`launcher` starts `scheduler` in a process of its own, which starts or joins a `cluster`. There a Tuner takes attempts
from the queue and makes each a `trial`. Its workers, which `ray_train` starts if there are several, each make an
`attempt` and post the outcome in `kv_store`. Meanwhile `reporting` sends their heartbeats to the `watchdog`.
"""
