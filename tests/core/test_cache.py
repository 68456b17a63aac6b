"""The disk cache, on good days and bad."""

import hashlib
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

import core_compiler as cc
from core_compiler.runtime import cache
from core_sdk import samples


def size(*folders):
    return sum(path.stat().st_size for folder in folders for path in folder.iterdir())


class TestCache:
    @pytest.fixture(autouse=True)
    def counting(self, tmp_path, monkeypatch):
        monkeypatch.setenv("CORE_CACHE_DIR", str(tmp_path / "cache"))
        self.folder, self.builds, build = tmp_path / "cache/modules", [], cc.Lowering.build
        monkeypatch.setattr(cc.Lowering, "build", lambda *a, **k: self.builds.append(1) or build(*a, **k))
        self.model, self.weights = samples.encoder(8, width=64, heads=2, layers=1), tmp_path / "cache/weights"

    def result(self, target="llvm", **options):
        module = cc.compile(self.model, target, **options)
        return module.run(samples.seeded_inputs(module.inputs))[0].tolist()

    def test_it_is_keyed_by_content_target_and_plugin_code(self, monkeypatch):
        first = self.result()
        assert (self.result(), len(self.builds)) == (first, 1)
        self.result("llvm -num-cores=1")
        monkeypatch.setitem(vars(cc.Registry.installed()), "fingerprint", "edited")
        self.result()
        assert len(self.builds) == 3
        weights = max(self.model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
        weights.raw_data = bytes(len(weights.raw_data))
        assert self.result() != first

    def test_a_corrupt_entry_is_replaced(self):
        first = self.result()
        (entry,) = self.folder.iterdir()
        entry.write_bytes(entry.read_bytes()[:-2000] + bytes(2000))
        assert (self.result(), self.result(), len(self.builds)) == (first, first, 2)

    def test_it_is_private_and_unused_if_others_can_write_to_it(self):
        self.result()
        assert stat.S_IMODE(self.folder.stat().st_mode) == 0o700
        self.folder.chmod(0o777)
        self.result()
        assert len(self.builds) == 2

    def test_it_is_bounded(self, monkeypatch):
        self.result()
        (entry,) = self.folder.iterdir()
        monkeypatch.setattr(cache, "_LIMIT", int(2.5 * entry.stat().st_size) + size(self.weights))
        for cores in (1, 2, 3):
            self.result(f"llvm -num-cores={cores}")
        assert len(list(self.folder.iterdir())) == 2 and size(self.folder, self.weights) <= cache._LIMIT

    def test_an_unwritable_cache_does_no_harm(self, monkeypatch):
        first = self.result()
        monkeypatch.setenv("CORE_CACHE_DIR", "/dev/null/cache")
        assert self.result() == first

    def test_many_threads_can_fill_it(self):
        with ThreadPoolExecutor(4) as threads:
            results = list(threads.map(lambda _: self.result(), range(4)))
        assert results == [self.result()] * 4
        assert len(list(self.folder.iterdir())) == 1

    def test_it_holds_each_weight_once(self):
        modules = [cc.compile(self.model, f"llvm -num-cores=1 -model=board{n}") for n in range(3)]
        large = {x.tobytes() for x in modules[0].program.constants if x.size >= 4096}
        assert sorted(path.read_bytes() for path in self.weights.iterdir()) == sorted(large)
        entries = [path.read_bytes() for path in self.folder.iterdir()]
        assert len(entries) == 3 and large and not any(x in entry for x in large for entry in entries)

    @pytest.mark.parametrize("keep", [None, 0, 100, -1])
    def test_a_lost_or_damaged_weight_is_packed_again(self, keep):
        first = self.result()
        weight = min(self.weights.iterdir())
        weight.unlink() if keep is None else weight.write_bytes(weight.read_bytes()[:keep] + b"?")
        assert (self.result(), self.result(), len(self.builds)) == (first, first, 2)

    def test_it_deletes_only_its_own_files(self, monkeypatch):
        self.result()
        cache.remember("notes", "old", b"old")
        notes, digest = self.folder.with_name("notes"), hashlib.sha256().hexdigest()
        names = [
            "checkpoint.bin",
            "model.ccm",
            digest,
            f"{digest}.ccm",
            f".{digest}.{digest[:12]}.partial",
        ]
        theirs = {folder / name for folder in (self.folder, self.weights, notes) for name in names}
        for path in theirs:
            path.write_bytes(bytes(1 << 20))
        (self.folder / "folder").mkdir()
        ours = {path for path in self.folder.parent.glob("*/*") if path.is_file()} - theirs
        monkeypatch.setattr(cache, "_LIMIT", 1 << 18)
        monkeypatch.setattr(cache, "_FOLDER_LIMIT", 40)
        self.model = samples.encoder(8, width=60, heads=2, layers=1)
        assert (self.result(), len(self.builds)) == (self.result(), 2)
        cache.remember("notes", "new", b"new")
        assert all(path.exists() for path in theirs) and not all(path.exists() for path in ours)
        assert (cache.recall("notes", "old"), cache.recall("notes", "new")) == (None, b"new")

    def test_damaged_bytes_are_not_recalled(self):
        cache.remember("notes", ("a", 1), b"binary")
        assert (cache.recall("notes", ("a", 1)), cache.recall("notes", ("a", 2))) == (b"binary", None)
        (path,) = self.folder.with_name("notes").iterdir()
        path.write_bytes(path.read_bytes()[:-1])
        assert cache.recall("notes", ("a", 1)) is None
