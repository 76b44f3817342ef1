"""Running sweeps. The only code that imports Ray.

`session` runs in the user's process and never imports Ray. It starts `scheduler` as a process of its own, where a
Tuner draws jobs from `job_queue` and runs each as a `trial`, whose workers call `worker.run_job`.
"""
