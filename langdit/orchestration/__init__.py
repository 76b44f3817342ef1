"""Running sweeps. `session` is one `sweep run`, in the user's process. Only `on_ray` imports Ray."""
