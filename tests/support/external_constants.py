"""The weights that a program keeps outside its `.pte`."""

from pathlib import Path


def write_external_constants(lowered, directory):
    """The path of the .ptd file, if the program has one."""
    lowered.manager.write_tensor_data_to_file(directory)
    return next(map(str, Path(directory).iterdir()), None)
