"""Finds out before training whether a folder can take a checkpoint."""

import errno
import tempfile
from pathlib import Path

import numpy as np

from megatrain_cli.checkpoint.io.reading import read_file
from megatrain_cli.checkpoint.io.writing import filling
from megatrain_cli.checkpoint.tensors import DamagedError
from megatrain_cli.errors import DiskError, DoesNotFitError, InputError

_TRIAL_BYTES = 5001  # no multiple of any block, like most files


def try_writing(folder: Path) -> None:
    """Writes a small file as checkpoints and exports are written, and reads it back as a resume would."""
    content = np.frombuffer(np.random.default_rng(0).bytes(_TRIAL_BYTES), np.uint8)
    failed = f"output.dir: a trial write in {folder} failed, so nothing could be saved there"
    try:
        # With a name, as a checkpoint has: some network file systems lose an open file that has none.
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".megatrain-") as file:
            with filling(file.fileno(), len(content)) as write:
                write(content)
            found = read_file(Path(file.name), 0, 0, len(content))
    except OSError as error:
        if error.errno == errno.ENOSPC:  # the plan judges that, and counts the files that the run will replace
            return
        if error.errno == errno.EDQUOT:
            raise DoesNotFitError(f"{failed} ({error.strerror}). Make room, or choose another disk.") from error
        raise InputError(f"{failed} ({error.strerror}). Choose a folder on another file system.") from error
    except (DiskError, DamagedError) as error:
        raise InputError(f"{failed} (it cannot be read back). Choose a folder on another file system.") from error
    if not np.array_equal(found, content):
        raise InputError(f"{failed} (other bytes came back). Choose a folder on another file system.")
