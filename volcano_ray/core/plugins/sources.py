"""A plug-in's source files: finds them, and imports them from memory, here or on a worker."""

import ast
import hashlib
import inspect
import linecache
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import decode_source, resolve_name, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

_NEVER_SENT = {"volcano_ray", *sys.stdlib_module_names}


class SourceFile(NamedTuple):
    module: str
    path: str
    content: bytes


type Sources = tuple[SourceFile, ...]


class _Importer(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    """Imports modules from their text, so that what runs is what was sent and recorded."""

    def __init__(self) -> None:
        self.files: dict[str, SourceFile] = {}
        self.of_file: dict[str, Sources] = {}  # by the module name that `import_file` gave
        self.lock = threading.RLock()

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return spec_from_loader(name, self) if name in self.files else None

    def get_filename(self, name: str) -> str:
        return self.files[name].path

    def get_data(self, path: str) -> bytes:
        sent = (file.content for file in reversed(self.files.values()) if file.path == path)
        return content if (content := next(sent, None)) is not None else Path(path).read_bytes()


_importer = _Importer()


def import_sources[T](sources: Sources, then: Callable[[], T]) -> T:
    """Calls `then` with these files importable. They replace an earlier version of themselves."""
    with _importer.lock:
        if _importer not in sys.meta_path:
            sys.meta_path.insert(0, _importer)
        is_edited = any(_importer.files.get(file.module, file) != file for file in sources)
        for file in sources:
            if is_edited:
                sys.modules.pop(file.module, None)
            _importer.files.pop(file.module, None)
            _importer.files[file.module] = file
            lines = decode_source(file.content).splitlines(keepends=True)
            linecache.cache[file.path] = len(file.content), None, lines, file.path  # for tracebacks
        return then()


def import_file(path: Path) -> ModuleType:
    """Imports a user's file.

    Under a name of its own, which hides no other module. It may import its neighbours.
    """
    content = path.read_bytes()
    neighbours = _local_files(path.parent, _imports(content, str(path), ""))
    digest = hashlib.sha256(ascii((path, content, neighbours)).encode()).hexdigest()
    name = f"plugin_{digest[:12]}"
    sources, searched = (SourceFile(name, str(path), content), *neighbours), list(sys.path)
    module = import_sources(sources, lambda: import_module(name))
    for folder in sys.path:  # research code often adds one
        if folder not in searched:
            sources += _local_files(Path(folder).absolute(), _imports(content, str(path), ""))
    _importer.of_file.setdefault(name, sources)
    return module


def sources_of(function: Callable[..., Any]) -> Sources:
    """The files that a worker needs in order to unpickle `function`.

    Its module and the user's own modules that this imports. Installed libraries are left out.
    """
    name, scope = function.__module__, inspect.unwrap(function).__globals__
    if name in _importer.of_file:
        return _importer.of_file[name]
    file = Path(getattr(sys.modules.get(name), "__file__", None) or "notebook").absolute()
    if (
        name == "__main__"
    ):  # it is pickled by value, and needs the modules that its globals are from
        names = (
            v.__name__ if inspect.ismodule(v) else getattr(v, "__module__", None)
            for v in scope.values()
        )
        return _local_files(file.parent, filter(None, names))
    return _local_files(file.parents[name.count(".") + (file.stem == "__init__")], [name])


def _local_files(root: Path, names: Iterable[str]) -> Sources:
    """The modules of these names under `root`, and those that they import."""
    waiting, found = list(names), {}
    is_installed = root.name in ("site-packages", "dist-packages")
    own = {name.partition(".")[0] for name in waiting}
    while waiting:
        name = waiting.pop()
        top, base = name.partition(".")[0], root.joinpath(*name.split("."))
        if name in found or not top or top in _NEVER_SENT or (is_installed and top not in own):
            continue
        path = next(filter(Path.is_file, (base / "__init__.py", Path(f"{base}.py"))), None)
        if path:
            found[name] = file = SourceFile(name, str(path), path.read_bytes())
            package = name if path.stem == "__init__" else name.rpartition(".")[0]
            waiting += (name.rpartition(".")[0], *_imports(file.content, file.path, package))
    for name in list(found):  # a package may have no __init__.py
        while name := name.rpartition(".")[0]:
            empty = SourceFile(name, str(root.joinpath(*name.split("."), "__init__.py")), b"")
            found.setdefault(name, empty)
    return tuple(sorted(found.values()))


def _imports(content: bytes, path: str, package: str) -> Iterator[str]:
    """Every name that may be a module which the code imports, also inside functions."""
    for node in ast.walk(ast.parse(content, path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
