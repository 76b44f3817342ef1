"""What the commands and the Python interface share: finding, running, reading and removing studies."""
