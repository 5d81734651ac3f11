"""Includes run one way between the folders of csrc."""

import graphlib
import re
from pathlib import Path

CSRC = Path(__file__).parents[1] / "csrc"

# Each folder, with the other folders that its files include. "core" and "bind" stand for the files
# directly in those folders: the Store class and the module's entry point.
INCLUDES = {
    "core/base": "",
    "core/hash": "core/base",
    "core/memory": "core/base core/hash",
    "core/store": "core/base core/hash core/memory",
    "core/eviction": "core/base core/hash core/memory core/store",
    "core/shared": "core/base core/store",
    "core": "core/base core/hash core/memory core/store core/eviction core/shared",
    "sparse": "core/base",
    "cuda": "core/base core/hash core",
    "bind/python": "core/base core/memory core/shared cuda",
    "bind/codec": "core/hash core/memory core cuda bind/python",
    "bind/device": "cuda bind/python bind/codec",
    "bind/cache": "core/base core/eviction core cuda bind/python bind/codec bind/device",
    "bind/tiers": "core/hash core cuda bind/python bind/codec bind/cache",
    "bind/rows": "bind/python bind/codec bind/cache bind/tiers",
    "bind/fingerprint": "bind/python",
    "bind/sparse": "sparse bind/python",
    "bind": "bind/python",
}
GENERATED = {"kernels.inc"}


def includes_of(path):
    return set(re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)) - GENERATED


def folder_of(name):
    return str(Path(name).parent)


FILES = {
    str(path.relative_to(CSRC)): includes_of(path)
    for path in CSRC.rglob("*")
    if path.suffix in {".h", ".cc", ".cu"}
}


def test_includes_name_files_by_their_path_in_csrc():
    assert set().union(*FILES.values()) - FILES.keys() == set()


def test_each_folder_includes_exactly_the_folders_in_the_table():
    found = {folder_of(name): set() for name in FILES}
    for name, included in FILES.items():
        found[folder_of(name)] |= set(map(folder_of, included)) - {folder_of(name)}
    assert found == {folder: set(others.split()) for folder, others in INCLUDES.items()}


def test_each_folder_includes_only_folders_earlier_in_the_table():
    earlier = set()
    for folder, others in INCLUDES.items():
        assert set(others.split()) <= earlier, folder
        earlier.add(folder)


def test_no_headers_include_each_other():
    assert set(graphlib.TopologicalSorter(FILES).static_order()) == FILES.keys()


def test_the_cache_never_includes_the_parameter_servers_code():
    folders = {"sparse", "bind/sparse"}
    users = {folder_of(name) for name in FILES if folders & set(map(folder_of, FILES[name]))}
    assert users == folders
