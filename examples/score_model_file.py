"""Score a model file as docs/model-file.md describes, with nothing but Python's standard library.

    python examples/score_model_file.py clicks.fm < rows.jsonl

It is slow, and meant for porting to other languages. Each line is a row: an object of cells, with
dates as seconds since 1970, or for a model of real features a list of [field, index, value].
"""

import json
import math
import re
import struct
import sys
from bisect import bisect_right
from compression import zstd
from datetime import datetime, timedelta
from itertools import accumulate, combinations, pairwise
from pathlib import Path

CODES = {"F32": "f", "F64": "d", "I16": "h", "I32": "i", "I64": "q", "U8": "B"}
TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
NUMERIC_ID = r"-?(\d{1,40}(\.\d{1,40})?([eE][-+]?\d\d?)?|inf)"


def read(path):
    data = memoryview(Path(path).read_bytes())
    first = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(bytes(data[8:first]))

    def resolve(item):
        if "$tensor" in item and header[item["$tensor"]]["dtype"] in CODES:
            entry = header[item["$tensor"]]
            start, stop = entry["data_offsets"]
            flat = data[first + start : first + stop]
            return flat.cast(CODES[entry["dtype"]], entry["shape"]).tolist() if flat else []
        if packed := item.get("$compressed"):
            planes, n_rows = zstd.decompress(bytes(packed["zstd"])), packed["shape"][0]
            flat = b"".join(planes[row::n_rows] for row in range(n_rows))
            return memoryview(flat).cast(CODES[packed["dtype"]], packed["shape"]).tolist()
        if texts := item.get("$texts"):
            spans = pairwise(texts["offsets"])
            return [bytes(texts["utf8"][start:stop]).decode() for start, stop in spans]
        return item.get("$integers", item)

    return json.loads(header["__metadata__"]["content"], object_hook=resolve)


def mix(bits):
    bits %= 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def key_of(cell):
    text = str(cell)
    if text.lower() in ("false", "true"):
        return int(text.lower() == "true")
    whole = re.fullmatch(r"(0|-?[1-9][0-9]*)(\.0+)?", text)
    if whole and -(2**63) <= int(whole[1]) < 2**63:
        return int(whole[1]) % 2**64
    data = text.encode()
    state = mix(len(data))
    for at in range(0, len(data) + 1, 8):
        state = mix(state ^ int.from_bytes(data[at : at + 8], "little"))
    return state


def position(ids, cell):
    keys = [key_of(known) for known in ids]
    return keys.index(key_of(cell)) if cell not in (None, "") and key_of(cell) in keys else -1


def n_features(part):
    if part["type"] == "Hashed":
        return 1 + part["n_buckets"]
    if part["type"] == "Spline":
        return 1 + len(part["knots"])
    return 2 + len(part.get("ids", part.get("edges", [])))


def read_number(reading, cell):
    """The number that a cell stands for, or None if it is missing."""
    measure, _, source = reading.partition(" of ")
    if source == "id":
        text = {"false": "0", "true": "1"}.get(str(cell).lower(), str(cell))
        return float(text) if re.fullmatch(NUMERIC_ID, text, re.ASCII) else None
    if cell is None:
        return None
    number = cell / TICKS_PER_SECOND[source or "s"]
    if measure in ("number", "time"):
        return number
    date = datetime(1970, 1, 1) + timedelta(seconds=number)
    return date.isoweekday() if measure == "weekday" else getattr(date, measure)


def to_float32(number):
    return struct.unpack("f", struct.pack("f", number))[0]


def spline_entries(knots, number):
    code = bisect_right(knots, number)
    if code in (0, len(knots)):
        return {max(code, 1): 1}
    low, high = knots[code - 1], knots[code]
    share = to_float32((number - low) / (high - low))
    return {code: to_float32(1 - share), code + 1: share}


def part_entries(part, cell):
    """Encode a cell with one column encoder (an item of `parts`), as {code: value}."""
    if part["type"] in ("Vocabulary", "Hashed"):
        ids = [id_ for id_ in (cell if isinstance(cell, list) else [cell]) if id_ not in (None, "")]
        if part["type"] == "Hashed":
            return {1 + mix(key_of(id_)) % part["n_buckets"]: 1 for id_ in ids} or {0: 1}
        return {2 + position(part["ids"], id_): 1 for id_ in ids} or {0: 1}
    if (number := read_number(part["reading"], cell)) is None:
        return {0: 1}
    if part["type"] == "Bins":
        return {1 + bisect_right(part["edges"], number): 1}
    if part["type"] == "Spline":
        return spline_entries(part["knots"], number)
    clipped = min(max(number, part["low"]), part["high"])
    return {1: to_float32((clipped - part["centre"]) / part["scale"])}


def all_parts(encoder):
    return encoder["parts"] + [part for side in encoder.get("sides", []) for part in side["parts"]]


def table_entries(encoder, row):
    """Encode a row of a table, as [(feature, field, value)]."""
    sides, parts = encoder.get("sides", []), all_parts(encoder)
    columns = list(dict.fromkeys(part["column"] for part in parts))
    fields = [columns.index(part["column"]) for part in parts for _ in range(n_features(part))]
    values, first = {}, 0
    for part in encoder["parts"]:
        values |= {first + code: x for code, x in part_entries(part, row[part["column"]]).items()}
        first += n_features(part)
    for side in sides:
        number = 1 + position(side["ids"], row[side["key"]])
        for at in range(side["starts"][number], side["starts"][number + 1]):
            values[first + side["features"][at]] = side["values"][at] if side["values"] else 1
        first += sum(map(n_features, side["parts"]))
    return [(feature, fields[feature], x) for feature, x in values.items()]


def matrix_entries(encoder, row):
    features = {
        key: at for at, key in enumerate(encoder.get("keys", range(len(encoder["fields"]))))
    }
    if "normalization" in encoder:
        return imported_entries(encoder, features, row)
    sums = {at: -centre for at, centre in enumerate(encoder["centres"]) if centre}
    for field, index, x in row:
        index = mix(index) % encoder["hash_size"] if encoder.get("hash_size") else index
        if (key := index + (field << 48 if encoder.get("has_fields") else 0)) in features:
            sums[features[key]] = sums.get(features[key], 0) + x
    return [(at, encoder["fields"][at], x / (encoder["scales"][at] or 1)) for at, x in sums.items()]


def imported_entries(encoder, features, row):
    kind, last = encoder["normalization"], len(encoder["field_names"]) - 1
    norm = 1 if kind == "none" else math.hypot(*(x for _, _, x in row)) or 1
    row = [(index, min(field, last), x / norm) for field, index, x in row]
    if kind == "xlearn-fm":
        row = [(i, f, x / norm) for i, f, x in row] + [(i + 2**48, f, x) for i, f, x in row]
    return [(features[key], field, x) for key, field, x in row if key in features]


def strength(weights, n_fields, c, i, f, j, g):
    """The interaction weight of feature i in field f with feature j in field g, for output c."""
    kind, k = weights["kind"], weights["n_factors"]
    if kind in ("linear", "poly2"):
        keys, key = weights["pair_keys"], min(i, j) << 32 | max(i, j)
        return weights["pair_weights"][keys.index(key)][c] if key in keys else 0
    left, right = weights["vectors"][i][c], weights["vectors"][j][c]
    if kind == "ffm":
        width = math.ceil(k / 4) * 4 if k <= 8 else math.ceil(k / 16) * 16
        left, right = left[g * width :], right[f * width :]
    r = weights["shared"][c][f * math.ceil(n_fields / 16) * 16 + g] if kind == "fwfm" else 1
    return r * sum(left[t] * right[t] for t in range(k))


def tree_leaves(trees, encoder, entries):
    """Yield the row's leaf of each tree, as a number for each output."""
    ends = list(accumulate(map(n_features, all_parts(encoder))))
    inputs = [0] * len(ends)
    for i, _, x in entries:
        inputs[bisect_right(ends, i)] += trees["positions"][i] * x
    for t, parts in enumerate(trees["parts"]):
        above = [j for j in range(3) if inputs[parts[j]] > trees["thresholds"][t][j]]
        yield trees["leaves"][t][sum(2**j for j in above)]


def raw_scores(model, row):
    encoder, weights, link = model["encoder"], model["weights"], model["link"]
    if "parts" in encoder:
        entries = table_entries(encoder, row)
        n_fields = 1 + max(field for _, field, _ in entries)
    else:
        entries, n_fields = matrix_entries(encoder, row), len(encoder["field_names"])
    crosses, active = model["crosses"] or {"members": []}, {-1, *(i for i, _, _ in entries)}
    matches = [at for at, members in enumerate(crosses["members"]) if active.issuperset(members)]
    leaves = list(tree_leaves(model["trees"], encoder, entries)) if model.get("trees") else []
    for c, score in enumerate(weights["intercept"]):
        score += sum(weights["linear"][i][c] * x for i, _, x in entries)
        for (i, f, x), (j, g, y) in combinations(entries, 2):
            score += strength(weights, n_fields, c, i, f, j, g) * x * y
        score += sum(crosses["weights"][at][c] for at in matches)
        score += sum(leaf[c] for leaf in leaves)
        yield link["offset"] + link["scale"] * score


def prediction(link, raw):
    if link["loss"] == "softmax":
        exps = [math.exp(score - max(raw)) for score in raw]
        return [value / sum(exps) for value in exps]
    [score] = raw
    if link["loss"] == "logistic":
        balance = math.erf(score / math.sqrt(2)) if link["is_probit"] else math.tanh(score / 2)
        return [(1 - balance) / 2, (1 + balance) / 2]
    if link["low"] is not None:
        return min(max(score, link["low"]), link["high"])
    return math.exp(score) if link["loss"] == "poisson" else score


if __name__ == "__main__":
    model = read(sys.argv[1])
    for line in sys.stdin:
        print(json.dumps(prediction(model["link"], list(raw_scores(model, json.loads(line))))))
