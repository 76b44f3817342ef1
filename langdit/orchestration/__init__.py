"""Runs a sweep's runs, on Ray or in this process. One run goes this way:

1. A `session`, of which there is one a round, runs in the user's process. It checks and prepares, sends a scheduler
   a `Job` with all the unfinished runs, and follows its events with `monitor`.
2. The scheduler is `ray.scheduler`, or `in_process` under `--debug`. It takes one attempt at a time from `run_queue`,
   as a `Job` with one run, and hands it to a worker.
3. `worker.attempt` locks the run, and calls the `Trainer`, which calls the `Evaluator` at each evaluated step.
4. The attempt's `Outcome` goes back to `run_queue`, which finishes the run or tries it again.
"""
