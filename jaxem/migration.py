"""Reading the pickles of version 0.1.0, which name their classes by modules that have moved."""

import os
import pickle
import sys
from pathlib import Path
from typing import Any

# These have not moved. Two families share their names with priors.
_UNMOVED_MODULES = ("jaxem.online", "jaxem.priors", "jaxem.sklearn")


def migrate_pickle(path: str | os.PathLike[str]) -> Any:
    """Return the object in a pickle that version 0.1.0 wrote, as current classes.

    The file is not changed; write the model and parameters again with `save`. Like `pickle.load`,
    this can run any code in the file, so read only files that you trust.

    Raises:
        ValueError: The file is truncated, is not a pickle, or holds an internal class.
    """
    with Path(path).open("rb") as file:
        try:
            return _MigratingUnpickler(file).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"{path} is truncated, or is not a pickle: {error}") from error


class _MigratingUnpickler(pickle.Unpickler):
    """Finds each class of jaxem by its name, in whichever module now defines it."""

    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith("jaxem.") or module in _UNMOVED_MODULES:
            return super().find_class(module, name)
        matches = [
            value
            for module_name, loaded in list(sys.modules.items())
            if module_name.startswith("jaxem.") and module_name not in _UNMOVED_MODULES
            if isinstance(value := vars(loaded).get(name), type) and value.__module__ == module_name
        ]
        if len(matches) != 1:
            raise ValueError(
                f"The pickle holds a {module}.{name}, which was internal; only models, parameters "
                "and results can be migrated."
            )
        return matches[0]
