"""The megatrain command. Its commands and files are the public interface; every Python module here is internal."""

__version__ = "0.1.0"
