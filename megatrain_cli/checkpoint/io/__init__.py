"""Large reads and writes, atomic folders and the lock on a folder."""
