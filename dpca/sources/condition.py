"""An SQL condition on rows. DuckDB parses and evaluates it, shut off from files and networks."""

from __future__ import annotations

import json
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from dpca.errors import InputError, shortened
from dpca.linalg import Array
from dpca.sources.names import find_names

if TYPE_CHECKING:
    import pyarrow as pa

Node = dict[str, Any]

_NOT_OF_ONE_ROW = {"SUBQUERY", "WINDOW", "STAR", "PARAMETER", "POSITIONAL_REFERENCE"}
_CHANGING = re.compile(
    r"now|today|age|(get_)?current_\w+|localtime\w*|transaction_timestamp|\w*(random|uuid)\w*", re.I
)
"""DuckDB's catalog knows others, but not these, which are keywords or read the clock unmarked."""
_OF_NUMBERS = re.compile(r"[-+*/%^]+|row|make_\w+|mod|abs|greatest|least|floor|ceil|round", re.I)
_WITH_OFFSET = re.compile(r"\d{4}-\d\d-\d\d[ T][\d:.]+ ?[-+]\d\d(:?\d\d)?")
_PADDED_KEY = "a padded key"
"""This way to read text applies only to partition keys such as month=01."""
_OF_DATES = re.compile(r"(iso)?(year|quarter|month|week|day|hour|minute|dow)\w*|date_?\w+", re.I)
_SIGNS = {
    "COMPARE_LESSTHAN": ["<"],
    "COMPARE_LESSTHANOREQUALTO": ["<="],
    "COMPARE_GREATERTHAN": [">"],
    "COMPARE_GREATERTHANOREQUALTO": [">="],
    "COMPARE_EQUAL": [">=", "<="],
    "COMPARE_BETWEEN": [">=", "<="],
}
_PRESENT = "CASE WHEN lower(?) NOT IN ('na', 'n/a', 'nan', 'null') THEN ? END"
_UNCLEAR = "error('the text ' || ? || ' cannot be compared as a date with that')"
_READINGS = {
    # The 30th of February is a day in some calendars of climate models.
    "a date": (
        f"CASE WHEN regexp_matches(?, '^[0-9]{{4}}[-/]') THEN coalesce(TRY_CAST(? AS TIMESTAMPTZ), "
        "CAST(regexp_replace(?, '-02-(29|30).*', '-02-28 23:59:59') AS TIMESTAMPTZ)) "
        f"WHEN {_PRESENT} IS NOT NULL THEN {_UNCLEAR} END"
    ),
    "an unclear date": f"CASE WHEN ? IS NOT NULL THEN {_UNCLEAR} ELSE ? END",
    "a whole number": f"CAST({_PRESENT} AS DECIMAL(38, 12))",
    "a number": f"CAST({_PRESENT} AS DOUBLE)",
    "true or false": f"CAST({_PRESENT} AS BOOLEAN)",
    "lower case": "lower(?)",
    _PADDED_KEY: "CAST(? AS BIGINT)",
}
"""Text is converted by these, since as text 01/10/2026 comes before 2026-01-01, and 10 before 9."""
_this_thread = threading.local()


@dataclass(frozen=True)
class Condition:
    """A condition is a SQL expression that says which rows are fitted."""

    text: str
    columns: tuple[str, ...]
    labels: tuple[str, ...]
    """These are the columns that must equal a value."""
    readings: Mapping[str, tuple[str, str]]
    """Each name in `sql` stands for a column, and for how that is read if it holds text."""
    sql: str
    on_bounds: str
    """This is a condition on a group's least and greatest values that is false only if no row
    matches.
    """
    padded: tuple[str, ...] = ()
    """These are the partition keys that are whole numbers with leading zeros."""

    @classmethod
    def parse(cls, text: str, names: Sequence[str], label: str) -> Condition:
        _require_quotes(text, names)
        with _explaining(text):
            root = _parsed(text)
            nodes = list(_walk(root))
        words = [node.get("function_name") or _column(node) or "" for node in nodes]
        known = {name.casefold() for name in names}
        for node, word in zip(nodes, words, strict=True):
            if node["class"] in _NOT_OF_ONE_ROW:
                raise _refused(text, "it looks beyond one row", "Use only a row's own columns.")
            if _is_changing(node) and not (_column(node) and word.casefold() in known):
                raise _refused(
                    text,
                    f"{word} gives another value each time",
                    "Write the date itself, or take a sample with `fit_rows`.",
                )
            if _WITH_OFFSET.fullmatch(node.get("literal", {}).get("text", "")):
                node["literal"]["text"] = _in_utc(node["literal"]["text"])
        found = {
            word: find_names([word], names, "`fit_where`", label)[0]
            for word in filter(None, map(_column, nodes))
        }
        if not found:
            raise _refused(text, "it names no column", "Put values, and no names, in 'quotes'.")
        labels = tuple(found[word] for word in _equated(root))
        readings = {}
        for node, how in _readings(root):
            name = found[node["column_names"][0]]
            alias = f"{name} as {how}" if how else name
            readings[alias] = name, how
            node["column_names"][0] = alias
        with _explaining(text):
            columns = tuple(dict.fromkeys(found.values()))
            return cls(text, columns, labels, readings, _spelled(root), _on_bounds(root))

    @property
    def identity(self) -> str:
        """Give what the chosen rows depend on: the text, with the times as they are read."""
        return _WITH_OFFSET.sub(lambda time: _in_utc(time[0]), self.text)

    def holds(self, table: pa.Table) -> Array:
        """Tell for each row whether it meets the condition.

        A null or a NaN makes a comparison false.
        """
        columns = {alias: (how, table[name]) for alias, name, how in self._columns()}
        with _explaining(self.text):
            return self._evaluated(self.sql, columns, unknown=False)

    def may_hold(self, bounds: Mapping[str, Sequence[pa.Array]]) -> Array:
        """Tell for each row group whether it can match, from the bounds of some columns, which are
        null if unknown.
        """
        import pyarrow as pa
        import pyarrow.compute as pc

        from dpca.sources.arrow import is_text, null_where

        groups = len(next(iter(bounds.values()))[0])
        columns = {}
        for alias, name, how in self._columns():
            ends = bounds.get(name) or [pa.nulls(groups)] * 2
            if how and is_text(ends[0].type):  # text is in another order
                ends = [null_where(pc.not_equal(*ends), end) for end in ends]
            ends = [*ends, pa.nulls(groups, ends[0].type)]  # bounds say nothing of nulls
            for which, cells in zip(("least", "greatest", "no"), ends, strict=True):
                columns[f"{which} {alias}"] = how, cells
        with suppress(InputError), _explaining(self.text):  # the rows will tell what is wrong
            return self._evaluated(self.on_bounds, columns, unknown=True)
        return np.ones(groups, bool)

    def _columns(self) -> Iterator[tuple[str, str, str]]:
        """Give each name that `sql` uses, with its column, and how that is read."""
        for alias, (name, how) in self.readings.items():
            yield alias, name, "" if how == _PADDED_KEY and name not in self.padded else how

    def _evaluated(self, sql: str, columns: Mapping[str, tuple[str, Any]], unknown: bool) -> Array:
        """Evaluate `sql` on `columns`, each of which comes with how to read it."""
        import duckdb
        import pyarrow as pa

        from dpca.sources.arrow import is_text, is_valid, to_numpy

        prepared = []
        for alias, (how, cells) in columns.items():
            value = _quoted(alias)
            if pa.types.is_floating(cells.type):
                value = f"nullif({value}, 'nan')"
            elif pa.types.is_date(cells.type) and how == "a date":
                value = f"CAST({value} AS TIMESTAMP)"  # or the other side would lose its time
            elif is_text(cells.type) and how:
                value = _READINGS[how].replace("?", f"nullif(trim({value}), '')")
            prepared.append(f"{value} AS {_quoted(alias)}")
        table = _Stream(pa.table({alias: _widened(cells) for alias, (_, cells) in columns.items()}))
        rows = _connection().from_arrow(table).select(", ".join(prepared))
        found = rows.select(duckdb.SQLExpression(sql)).to_arrow_table().column(0).combine_chunks()
        if found.type != pa.bool_() or len(found) != len(table.table):
            raise _refused(self.text, "it is not true or false for each row", "Compare it.")
        return np.where(is_valid(found), to_numpy(found).view(bool), unknown)


def _widened(cells: Any) -> Any:
    """Give float16, which DuckDB does not have, as float32."""
    import pyarrow as pa

    return cells.cast(pa.float32()) if cells.type == pa.float16() else cells


def _require_quotes(text: str, names: Sequence[str]) -> None:
    """Refuse a name such as Sepal.Length without its quotes, which SQL would take apart."""
    bare = re.sub(r""" '[^']*' | "[^"]*" """, "", text, flags=re.VERBOSE).casefold()
    words = set(re.findall(r"\w+", bare))
    plain_names = {name.casefold() for name in names}
    for name in sorted(names, key=len, reverse=True):
        first = re.match(r"[^\W\d]\w*(?=\W)", name.casefold())
        is_taken_apart = first and first[0] in words and first[0] not in plain_names
        if is_taken_apart and re.search(rf"(?<!\w){re.escape(name.casefold())}(?!\w)", bare):
            raise _refused(
                text, f"SQL takes the name {name} apart", f"Write it as {_quoted(name)}."
            )


def _in_utc(time: str) -> str:
    """Move a time with an offset to UTC. Beside a column with no zone, SQL drops the offset."""
    with suppress(ValueError):
        return str(datetime.fromisoformat(time).astimezone(UTC))
    return time


def _is_changing(node: Node) -> bool:
    """Tell whether it may give another value when it is asked again, as the clock does."""
    if _CHANGING.fullmatch(node.get("function_name") or _column(node) or ""):
        return True
    name = node.get("function_name", "")
    return name.isidentifier() and _is_changing_function(name.lower())


@cache
def _is_changing_function(name: str) -> bool:
    forms = _functions().get(name, [])
    if any(stability == "VOLATILE" for stability, _ in forms):
        return True
    inner = {word.lower() for _, macro in forms for word in re.findall(r"\w+", macro or "")}
    return any(_CHANGING.fullmatch(word) or _is_changing_function(word) for word in inner - {name})


@cache
def _functions() -> dict[str, list[tuple[str | None, str | None]]]:
    """List, for each of DuckDB's functions, the stability and any macro of each of its forms."""
    found = defaultdict(list)
    query = "SELECT function_name, stability, macro_definition FROM duckdb_functions()"
    for name, stability, macro in _connection().sql(query).fetchall():
        found[name].append((stability, macro))
    return dict(found)


@dataclass(frozen=True)
class _Stream:
    """Given a table as such, DuckDB would import Arrow's datasets and pandas."""

    table: pa.Table

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.table.__arrow_c_stream__(requested_schema)


@cache
def _database() -> Any:
    import duckdb

    closed = ("enable_external_access", "autoinstall_known_extensions")
    database = duckdb.connect(config={**dict.fromkeys(closed, False), "threads": 1})
    database.execute("SET GLOBAL TimeZone = 'UTC'; SET lock_configuration = true")
    return database


def _connection() -> Any:
    if not hasattr(_this_thread, "connection"):
        _this_thread.connection = _database().cursor()
    return _this_thread.connection


def _refused(text: str, problem: str, advice: str) -> InputError:
    return InputError(f'Cannot use `fit_where` "{shortened(text)}": {problem}. {advice}')


@contextmanager
def _explaining(text: str) -> Iterator[None]:
    import duckdb

    try:
        yield
    except (duckdb.Error, RecursionError) as error:
        problem = shortened(str(error).splitlines()[0].split(" Error: ")[-1].rstrip(". "), 200)
        is_of_dates = re.search("date|timestamp", problem, re.IGNORECASE)
        advice = "Dates, in it and in text, must read as '2026-10-01'." if is_of_dates else ""
        raise _refused(text, problem, f"Correct the SQL. {advice}".strip()) from None


def _call(function: str, text: str) -> str:
    import duckdb

    call = duckdb.FunctionExpression(function, duckdb.ConstantExpression(text))
    return str(_connection().sql("SELECT 1").select(call).fetchall()[0][0])


def _statement(expression: str) -> Any:
    return json.loads(_call("json_serialize_sql", f"SELECT {expression}\n"))


def _parsed(text: str) -> Node:
    import duckdb

    statements = _statement(f"({duckdb.SQLExpression(text)}\n)").get("statements")
    if not statements or len(statements) > 1:
        duckdb.extract_statements(f"SELECT ({text}\n)")
        raise _refused(text, "it is not one expression", "Give only what would follow WHERE.")
    node: Node = statements[0]["node"]["select_list"][0]
    return node


def _spelled(node: Node) -> str:
    statement = _statement("1")
    statement["statements"][0]["node"]["select_list"] = [node]
    return _call("json_deserialize_sql", json.dumps(statement)).removeprefix("SELECT ")


def _walk(tree: Any) -> Iterator[Node]:
    if isinstance(tree, dict) and "class" in tree:
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(child, dict | list):
            yield from _walk(child)


def _column(node: Node) -> str | None:
    return node["column_names"][0] if node["class"] == "COLUMN_REF" else None


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _operands(node: Node) -> list[Node]:
    keys = ("left", "right", "input", "lower", "upper")
    is_comparison = node["type"].startswith("COMPARE_")
    return (node.get("children") or [node[k] for k in keys if k in node]) if is_comparison else []


def _equated(node: Node) -> Iterator[str]:
    if node["type"] == "CONJUNCTION_AND":
        yield from (word for child in node["children"] for word in _equated(child))
    elif node["type"] in ("COMPARE_EQUAL", "COMPARE_IN"):
        first, *others = _operands(node)
        if (word := _column(first)) and not any(map(_column, _walk(others))):
            yield word


def _readings(root: Node) -> list[tuple[Node, str]]:
    """Yield each mention of a column, and what it is taken for there."""
    found = {id(root): "true or false"}
    for node in _walk(root):
        if node["class"] == "CONJUNCTION" or node["type"] == "OPERATOR_NOT":
            found |= dict.fromkeys(map(id, node["children"]), "true or false")
        elif _OF_DATES.fullmatch(node.get("function_name", "")):
            found |= {id(argument["expression"]): "a date" for argument in node["arguments"]}
        elif _OF_NUMBERS.fullmatch(node.get("function_name", "")):
            found |= {id(argument["expression"]): _PADDED_KEY for argument in node["arguments"]}
        else:
            found |= dict.fromkeys(map(id, _operands(node)), _compared_as(node))
    return [(node, found.get(id(node), "")) for node in _walk(root) if _column(node)]


def _compared_as(node: Node) -> str:
    parts = list(_walk([each for each in _operands(node) if not any(map(_column, _walk(each)))]))
    literals = [each["literal"] for each in parts if "literal" in each]
    kinds = {each["kind"] for each in literals}
    texts = [each.get("text", "") for each in literals]
    is_ordered = "THAN" in node["type"] or "BETWEEN" in node["type"]

    def has(pattern: str) -> bool:
        return any(re.fullmatch(pattern, text, re.IGNORECASE) for text in texts)

    makes_dates = any(re.search("date|timestamp", each.get("function_name", "")) for each in parts)
    if makes_dates or has(r"\d{4}[-/]\d\d?[-/]\d\d?([ T]\d.*)?"):
        return "a date"
    if kinds == {"STRING"} and is_ordered and has(r"\d+[-./]\w+[-./]\d+.*|(19|20)\d{6}"):
        return "an unclear date"
    if kinds == {"BOOLEAN"}:
        return "true or false"
    if has("true|false") and all(text.islower() for text in texts):
        return "lower case"
    if kinds and kinds <= {"INTEGER", "NUMERIC"}:
        return "a number" if "NUMERIC" in kinds else "a whole number"
    return _PADDED_KEY if all(map(str.isdecimal, texts)) else ""


def _on_bounds(node: Node) -> str:
    if node["class"] == "CONJUNCTION":
        word = node["type"].removeprefix("CONJUNCTION_")
        return "(" + f" {word} ".join(map(_on_bounds, node["children"])) + ")"
    first, *others = _operands(node) or [node]
    are_constants = not any(each["class"] in ("COLUMN_REF", "COLLATE") for each in _walk(others))
    if (
        len(first.get("column_names", ())) == 1
        and are_constants
        and (signs := _SIGNS.get(node["type"]))
    ):
        least, greatest = _bounds(first["column_names"][0])
        values = _spelled(others[0]), _spelled(others[-1])
        tests = zip(signs, values, strict=False)
        return (
            "(" + " AND ".join(f"{least if '<' in s else greatest} {s} {v}" for s, v in tests) + ")"
        )
    # Anything else about one column is known where that has one value, as a partition key has.
    columns = set(filter(None, map(_column, _walk(node))))
    if len(columns) != 1:
        return "TRUE"
    name = columns.pop()
    value, null = (_spelled(_about(node, f"{which} {name}")) for which in ("least", "no"))
    return f"CASE WHEN {' = '.join(_bounds(name))} THEN {value} OR ({null}) IS TRUE END"


def _about(node: Node, column: str) -> Node:
    copy: Node = json.loads(json.dumps(node))
    for each in filter(_column, _walk(copy)):
        each["column_names"][0] = column
    return copy


def _bounds(name: str) -> tuple[str, str]:
    return _quoted(f"least {name}"), _quoted(f"greatest {name}")
