"""The only code that imports Ray.

A session starts `scheduler` as a process of its own. There a Tuner draws runs from the queue and makes each a `trial`,
whose workers each make an `attempt`.
"""
