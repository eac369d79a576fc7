"""What a run may do to the files that lie at its output: replace or remove ours, and keep all others."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import onnx

from onnx_cachefix.errors import UsageError
from onnx_cachefix.run.configuration import dump
from onnx_cachefix.run.purposes import DECODER, PURPOSES, RECORD, FileNames, Purpose
from onnx_cachefix.targets.ownership import COMPANIONS, Ownership, folder_places, metadata_of
from onnx_cachefix.targets.saved_slots import slots_file
from onnx_cachefix.targets.staging import files_in


class Output(ABC):
    """Where a run writes. All names are relative to `root`."""

    def __init__(self, root: Path, graph: Path) -> None:
        self.root, self.graph, self.owner = root, graph, Ownership(root)
        # What the run reads: the source's files and the configuration's.
        self.inputs: list[Path] = []
        self.warnings: list[str] = []

    def require_replaceable(self, names: Iterable[Path]) -> None:
        if foreign := self._foreign(self.owner.existing(names)):
            listed, them = ", ".join(f"'{self.root / name}'" for name in foreign), "them" if foreign[1:] else "it"
            raise UsageError(
                f"This would overwrite {listed}, and onnx-cachefix did not write {them}, or not in that form. "
                f"Choose another output, or move {them} away."
            )

    def require_room_for(self, staged: Path) -> None:
        """Refuse staged files that would take the place of the user's, unless they are the same."""
        self.require_replaceable(name for name in files_in(staged) if not self._is_same(name, staged))

    def write_record(self, staged: Path, but: Collection[Path] = ()) -> None:  # noqa: B027 - a file has none
        """Note the staged files as ours."""

    def settle(self, staged: Path) -> list[Path]:
        """Make the staged files ready to go in. Returns the old ones that they do not need, graphs before weights."""
        self.require_room_for(staged)
        written = files_in(staged)
        for name in self._foreign(self.owner.existing(written)):
            (staged / name).unlink()  # the user has that very file, and it stays theirs
        groups = self._stale_groups(written)
        leftovers = list(dict.fromkeys(name for each in groups if not any(map(self._is_users, each)) for name in each))
        if stayed := self.owner.existing(name for name in self._rivals() if name not in (*written, *leftovers)):
            self.warnings.append(
                f"the output has files that this run did not write ({', '.join(repr(str(name)) for name in stayed)}): "
                "they may be yours, so they were kept, but they could be taken for a part of the new model"
            )
        return leftovers

    @abstractmethod
    def _foreign(self, names: Sequence[Path]) -> list[Path]:
        """Those of these existing files that may not be replaced."""

    @abstractmethod
    def _stale_groups(self, written: Collection[Path]) -> list[list[Path]]:
        """Our files that `written` does not replace. Those of a group go or stay together."""

    def _rivals(self) -> list[Path]:
        """The files that would pass for a part of the model."""
        return [slots_file(self.graph)]

    def _is_same(self, name: Path, staged: Path) -> bool:
        old, new = self.root / name, staged / name
        is_alike = self.owner.existing([name]) and old.stat().st_size == new.stat().st_size
        return bool(is_alike) and name != self.graph and self.owner.digest(old) == self.owner.digest(new)

    def _unwritten(self, names: Iterable[Path], written: Collection[Path]) -> list[Path]:
        return self.owner.existing(name for name in names if name not in written)

    def _is_users(self, name: Path) -> bool:
        return (self.root / name).is_symlink() or self._is_input(name)

    def _is_input(self, name: Path) -> bool:
        return (self.root / name).exists() and any(map((self.root / name).samefile, self.inputs))


class FileOutput(Output):
    """The user named the file, so it is replaced whoever wrote it, with the weights that it reads."""

    def _foreign(self, names: Sequence[Path]) -> list[Path]:
        foreign = [name for name in names if name != self.graph]
        for purpose in (DECODER, *PURPOSES) if foreign else ():
            read = self.owner.any_graph if purpose is DECODER else self.owner.own_graph
            if (model := read(graph := self._graph_for(purpose))) is not None:
                foreign = [name for name in foreign if name not in (graph, *self._side_files(model, purpose))]
        return foreign

    def _stale_groups(self, written: Collection[Path]) -> list[list[Path]]:
        """The members that the old decoder names, which are of no use without it."""
        weights = (FileNames().data(self.graph, purpose) for purpose in (DECODER, *PURPOSES))
        names = [*map(self._graph_for, PURPOSES), *weights, slots_file(self.graph)]
        if not self._unwritten(names, written) or (old := self.owner.own_graph(self.graph)) is None:
            return []
        groups = [[name] for name in self._unwritten(self._side_files(old, DECODER), written)]
        for purpose in PURPOSES:
            if (model := self._member_of(self.graph, purpose)) is not None and not self._is_shared(purpose):
                groups.append(self._unwritten([self._graph_for(purpose), *self._side_files(model, purpose)], written))
        return groups

    def _graph_for(self, purpose: Purpose) -> Path:
        return FileNames().graph(self.graph, purpose)

    def _side_files(self, model: onnx.ModelProto, purpose: Purpose) -> list[Path]:
        return self.owner.side_files(model, self._graph_for(purpose), [FileNames().data(self.graph, purpose)])

    def _member_of(self, decoder: Path, purpose: Purpose) -> onnx.ModelProto | None:
        """The output's graph of that purpose, if it was written with `decoder`: both hold its digest."""
        main, model = self.owner.own_graph(decoder), self.owner.own_graph(self._graph_for(purpose))
        if main is None or model is None or purpose not in (metadata := metadata_of(main)).purposes:
            return None
        signature = {each: digest for each, digest in metadata.digests.items() if each is purpose}
        return model if metadata_of(model).digests == signature else None

    def _is_shared(self, purpose: Purpose) -> bool:
        """Whether a file of another suffix reads it too, as `m` and `m.onnx` can."""
        stem = self.graph.name.removesuffix(".onnx")
        others = {Path(path.name) for path in self.root.iterdir() if stem in (path.name, path.stem)} - {self.graph}
        return any(self._member_of(other, purpose) is not None for other in others)


class FolderOutput(Output):
    def write_record(self, staged: Path, but: Collection[Path] = ()) -> None:
        names = (name for name in files_in(staged) if name not in (RECORD, *but))
        (staged / RECORD).write_bytes(dump({name.as_posix(): self.owner.digest(staged / name) for name in names}))

    def settle(self, staged: Path) -> list[Path]:
        """A doubtful file that this run changes or lacks would spoil the new model, so it gets another name."""
        written, doubtful = files_in(staged), self._doubtful(self.owner.existing(COMPANIONS))
        same = {name for name in doubtful if name in written and self._is_same(name, staged)}
        moved = sorted(name for name in doubtful - same if name in written or not self._is_users(name))
        for name in moved:
            shutil.copyfile(self.root / name, staged / _backup(name))
            self.warnings.append(f"the folder did not list our files, so its '{name}' was kept as '{_backup(name)}'")
        leftovers = super().settle(staged)
        self.write_record(staged, but=[*map(_backup, moved), *filter(self._is_input, same)])
        return leftovers

    def _foreign(self, names: Sequence[Path]) -> list[Path]:
        replaceable = {RECORD, *self.owner.ours_in_folder(set(names) - {RECORD}), *self._doubtful(names)}
        return [name for name in names if name not in replaceable]

    def _doubtful(self, names: Iterable[Path]) -> set[Path]:
        """Those that an earlier release may have written, and the user may have changed."""
        found = set(names).intersection(COMPANIONS)
        return found - self.owner.ours_in_folder(found) if found and self.owner.has_lost_track() else set()

    def _stale_groups(self, written: Collection[Path]) -> list[list[Path]]:
        graphs = folder_places()
        groups = [self._unwritten([graph, *self.owner.data_names(graph)], written) for graph in graphs]
        groups += [[name] for name in self._unwritten([*COMPANIONS, *map(slots_file, graphs)], written)]
        ours = self.owner.ours_in_folder(name for group in groups for name in group)
        ours |= {name for name in COMPANIONS if _backup(name) in written}
        return [group for group in groups if ours.issuperset(group)]

    def _rivals(self) -> list[Path]:
        return [*folder_places(), *COMPANIONS, *super()._rivals()]


def _backup(name: Path) -> Path:
    return name.with_name(f"{name.name}.old")
