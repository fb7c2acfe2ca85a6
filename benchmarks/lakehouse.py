"""The grid's Delta cells. Each gives dpca's run, and the run that it is held against."""

import json
import os
import shutil
import sys
from functools import partial

import measure
import pyarrow.parquet as pq
from deltalake import Schema
from workloads import DATA

TABLE = DATA / "delta"


def commit(version, files, *actions):
    """Add hard links to `files`, which are by their names in the table."""
    adds = []
    rows = {}
    for name, file in files.items():
        (TABLE / name).parent.mkdir(exist_ok=True)
        os.link(file, TABLE / name)
        stat = file.stat()
        if stat.st_ino not in rows:
            rows[stat.st_ino] = pq.read_metadata(file).num_rows
        add = {"path": name, "size": stat.st_size, "modificationTime": version}
        stats = json.dumps({"numRecords": rows[stat.st_ino]})
        adds.append({"add": add | {"partitionValues": {}, "dataChange": True, "stats": stats}})
    lines = "\n".join(map(json.dumps, [*actions, *adds]))
    (TABLE / f"_delta_log/{version:020}.json").write_text(lines)


def table_of(source):
    shutil.rmtree(TABLE, ignore_errors=True)
    (TABLE / "_delta_log").mkdir(parents=True)
    files = {file.name: file for file in sorted(source.iterdir())}
    metadata = {
        "id": "benchmark",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": Schema.from_arrow(pq.read_schema(next(source.iterdir()))).to_json(),
        "partitionColumns": [],
        "configuration": {},
    }
    protocol = {"minReaderVersion": 1, "minWriterVersion": 2}
    commit(0, files, {"protocol": protocol}, {"metaData": metadata})
    return files


def whole(workload, repeats):
    source, truth = workload.make()
    table_of(source)
    measure.warm(source)
    sources = {"dpca": TABLE, "the same files as Parquet": source}
    flags = ["--components", workload.components]
    runs = {who: [] for who in sources}
    for _ in range(repeats):
        for who, path in sources.items():
            runs[who].append(measure.dpca(path, truth, *flags))
    return {who: min(own, key=lambda run: run.seconds) for who, own in runs.items()}


def night(workload, repeats):
    """Time a night that appends 1%, and rewrites three files without some of their rows."""
    source, truth = workload.make()
    files = list(table_of(source).items())
    measure.warm(source)
    reduce = partial(measure.dpca, TABLE, truth, "--components", workload.components)
    full = reduce()
    nights = []
    for number in range(1, repeats + 1):
        added = {f"{number}-{name}": file for name, file in files[: len(files) // 100]}
        commit(2 * number - 1, added)
        changed = files[number :: len(files) // 3 + 1]
        rewritten = {}
        for name, file in changed:
            rewritten[f"without-{name}"] = DATA / f"without-{name}"
            pq.write_table(pq.read_table(file).slice(10), DATA / f"without-{name}")
        removed = [{"remove": {"path": name, "dataChange": True}} for name, _ in changed]
        commit(2 * number, rewritten, {"commitInfo": {"operation": "DELETE"}}, *removed)
        for file in rewritten.values():
            file.unlink()
        os.sync()
        nights.append(reduce("--refit", "never", fresh=False))
    return {"dpca": min(nights, key=lambda run: run.seconds), "the full job": full}


def plan(workload, repeats):
    source, _ = workload.make()
    table_of(source)
    command = [sys.executable, "-m", "dpca", "plan"]
    return {
        "dpca": measure.best(repeats, partial(measure.process, [*command, TABLE])),
        "the same files as Parquet": measure.process([*command, source]),
    }
