"""YAML and JSON files are loaded within the stated limits."""

import json

import pytest
from layouts import write

from sfodkit import SfodkitError, open_dataset
from sfodkit.runs.recipe import find_recipe
from sfodkit.runtime.documents import MAX_DEPTH, MAX_YAML_BYTES, load_json, load_yaml


def nest_lists(depth, content=""):
    return "[" * depth + content + "]" * depth


ALIAS_LEVELS = "l0: &l0 [car]\n" + "".join(f"l{n + 1}: &l{n + 1} [{f'*l{n}, ' * 9}]\n" for n in range(12))
REJECTED_YAML = {
    "ninefold aliases": (ALIAS_LEVELS + "names: *l12", "aliases expand past the limit"),
    "long scalar": (f"a: &a {'x' * 2000}\nnames: [{'*a, ' * 60}]", "aliases expand past the limit"),
    "recursive alias": ("names: &a [*a]", "recursive"),
    "deep lists": (f"names: {nest_lists(5000)}", "limit of 64 levels"),
    "deep through aliases": (f"a: &a {nest_lists(40)}\nnames: {nest_lists(40, '*a')}", "limit of 64 levels"),
    "large file": ("#" * (MAX_YAML_BYTES + 1), "limit of 4 MiB"),
}


@pytest.mark.parametrize("read", [open_dataset, find_recipe])
@pytest.mark.parametrize("name", REJECTED_YAML)
def test_yaml_exceeding_limit_is_rejected(read, name):
    content, message = REJECTED_YAML[name]
    with pytest.raises(SfodkitError, match=rf"data\.yaml: .*{message}"):
        read(write("data.yaml", content))


def test_ordinary_aliases_and_merge_keys_are_expanded():
    path = write("a.yaml", "base: &base {lr: 0.5}\nrun: {<<: *base, steps: 2}\ncopy: *base")
    assert load_yaml(path) == {"base": {"lr": 0.5}, "run": {"lr": 0.5, "steps": 2}, "copy": {"lr": 0.5}}
    assert load_yaml(path, typed=False)["copy"] == {"lr": "0.5"}


@pytest.mark.parametrize("load", [load_json, load_yaml])
def test_depth_limit_is_exact(load):
    assert json.dumps(load(write("a.txt", nest_lists(MAX_DEPTH)))) == nest_lists(MAX_DEPTH)
    with pytest.raises(ValueError, match="limit of 64 levels"):
        load(write("a.txt", nest_lists(MAX_DEPTH + 1)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_brackets_in_json_strings_are_not_nesting(encoding, tmp_path):
    expected = ["\\", '"' + "[" * 100, "", "{" * 100, "\u5b22" * 100]
    (tmp_path / "a.json").write_text(json.dumps(expected, ensure_ascii=False), encoding)
    assert load_json(tmp_path / "a.json") == expected
