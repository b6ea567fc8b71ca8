"""The comparisons. Each is a function from a `Track` to a `Table`."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from benchmarks.race import Entry, Track
from benchmarks.report import Table, ratio
from benchmarks.workload import Model

OURS = "sparse_optax"
_PEERS = {
    "rowwise_adagrad": ["Caffe2", "FBGEMM"],
    "adagrad": ["Caffe2", "FBGEMM", "torch.optim"],
    "adam": ["Caffe2", "torch.optim"],
    "rowwise_adam": ["Caffe2"],
    "momentum": ["Caffe2"],
}
_MAIN_OPTIMIZERS = ("rowwise_adagrad", "adagrad", "adam")
_NUM_IDS = 16_384


def _race(
    track: Track, names: Sequence[str], model: Model, batches: Sequence[tuple]
) -> list[dict]:
    """For each `(num_ids, kind)`, the timing of each contender."""
    timings = track.race([Entry(n, model, *batch) for n in names for batch in batches])
    return [
        {n: timings.get(Entry(n, model, *batch)) for n in names} for batch in batches
    ]


def _lead(row: dict, optimizer: str) -> dict[str, float | None]:
    ratios = filter(None, (ratio(row.get(p), row[OURS]) for p in _PEERS[optimizer]))
    return {"fastest peer / ours": min(ratios, default=None)}


def grid(track: Track) -> Table:
    table = Table("One update of 1,000,000 rows, in ms")
    sizes, kinds = (4096, 65_536), ("uniform", "zipf")
    for optimizer, width in itertools.product(_MAIN_OPTIMIZERS, (16, 64, 128)):
        model, peers = Model(optimizer, width), _PEERS[optimizer]
        names = [OURS, "update + apply", track.floor, *peers, "XLA back end"]
        names += [] if optimizer == "rowwise_adagrad" else ["dense optax"]
        blanks = dict.fromkeys([*names[:3], *_PEERS["adagrad"], "dense optax"])
        cells = list(itertools.product(sizes, kinds))
        entries = [Entry(name, model, *cell) for name in names for cell in cells]
        entries += [
            Entry(f"{name} in a program", model, sizes[0], kind)
            for name, kind in itertools.product((OURS, "Caffe2"), kinds)
        ]
        timings = track.race(entries)
        for cell in cells:
            timing = lambda name: timings.get(Entry(name, model, *cell))  # noqa: B023
            row: dict = {name: timing(name) for name in names}
            ours, theirs = (timing(f"{x} in a program") for x in (OURS, "Caffe2"))
            row |= {"one more, ours": ours, "one more, Caffe2": theirs}
            row |= _lead(row, optimizer) | {
                "one more, Caffe2 / ours": ratio(theirs, ours),
                "ours / floor": ratio(row[OURS], row[track.floor]),
                "update + apply / ours": ratio(row["update + apply"], row[OURS]),
            }
            labels = dict(optimizer=optimizer, width=width, ids=cell[0], kind=cell[1])
            table.rows.append(labels | blanks | row)

    for optimizer, size in itertools.product(_MAIN_OPTIMIZERS, sizes):
        rows = [
            x for x in table.rows if (x["optimizer"], x["ids"]) == (optimizer, size)
        ]
        for name in "fastest peer / ours", "one more, Caffe2 / ours", "ours / floor":
            table.summarize(name, rows, f"{optimizer}, {size:,} ids: ")
    table.summarize("update + apply / ours", table.rows)
    return table


def accelerator(track: Track) -> Table:
    """`grid` for a GPU, whose few cells reach the batches that can fill one."""
    table = Table("One update of 1,000,000 rows of width 64, in ms")
    batches = list(itertools.product((4096, 65_536, 2**19), ("uniform", "zipf")))
    for optimizer in _MAIN_OPTIMIZERS:
        peers = [] if optimizer == "rowwise_adagrad" else ["torch.optim", "dense optax"]
        rows = _race(track, [OURS, track.floor, *peers], Model(optimizer), batches)
        for (num_ids, kind), row in zip(batches, rows, strict=True):
            leads = {f"{name} / ours": ratio(row[name], row[OURS]) for name in peers}
            leads["ours / floor"] = ratio(row[OURS], row[track.floor])
            labels = {"optimizer": optimizer, "ids": num_ids, "kind": kind}
            table.rows.append(labels | row | leads)
    return table


def others(track: Track) -> Table:
    table = Table(f"Other optimizers and widths: {_NUM_IDS:,} uniform ids, in ms")
    models = [Model(name) for name in ("rowwise_adagrad", "rowwise_adam", "momentum")]
    models += [
        Model(name, w) for name in _MAIN_OPTIMIZERS[:2] for w in (12, 36, 100, 256)
    ]
    for model in models:
        names = [OURS, *_PEERS[model.optimizer][:2], "XLA back end"]
        (row,) = _race(track, names, model, [(_NUM_IDS,)])
        row |= _lead(row, model.optimizer)
        row |= {"XLA / ours": ratio(row["XLA back end"], row[OURS])}
        table.rows.append({"optimizer": model.optimizer, "width": model.width} | row)
    return table


def pipelines(track: Track) -> Table:
    table = Table("One update of 800,000 rows, over that of a fused optimizer")
    like_adam = "lazy(adamw)", "lazy(yogi)", "ftrl", "smart_decay_adam"
    bases = dict.fromkeys((*like_adam, "adamw as a chain", "exact.adamw"), "adam")
    bases |= dict.fromkeys(("adagrad, max_row_norm", "clip, adagrad"), "adagrad")
    bases["counter_halflife"] = "rowwise_adagrad"
    batches = list(itertools.product((4096, 40_000, 65_536), ("uniform", "zipf")))
    shapes = [(48, "float32"), (16, "float32"), (100, "float32"), (48, "bfloat16")]
    for (width, dtype), base in itertools.product(
        shapes, dict.fromkeys(bases.values())
    ):
        model = lambda name: Model(name, width, 800_000, dtype)  # noqa: B023
        names = [name for name in bases if bases[name] == base]
        own = batches if (width, dtype) == shapes[0] else batches[2:4]
        timings = track.race(
            [Entry(OURS, model(name), *x) for name in (base, *names) for x in own]
        )
        for name in names:
            row: dict = {"pipeline": name, "over": base, "width": width, "table": dtype}
            for num_ids, kind in own:
                pair = (Entry(OURS, model(x), num_ids, kind) for x in (name, base))
                row[f"{num_ids:,} {kind}"] = ratio(*map(timings.get, pair))
            table.rows.append(row)
    return table


def lazy(track: Track) -> Table:
    table = Table(
        "`lazy(optax.adamw)` against `torch.optim.SparseAdam`: width 64, in ms"
    )
    batches = list(itertools.product((4096, 65_536), ("uniform", "zipf")))
    rows = _race(track, ["lazy(adamw)", "torch.optim"], Model("adam"), batches)
    for (num_ids, kind), row in zip(batches, rows, strict=True):
        lead = {"torch / ours": ratio(row["torch.optim"], row["lazy(adamw)"])}
        table.rows.append({"ids": num_ids, "kind": kind} | row | lead)
    return table


def exact(track: Track) -> Table:
    table = Table("Whole steps of AdamW on rows of width 64, in ms")
    names = ["dense adamw", "TrainState", "exact.adamw", OURS, "lazy(adamw)"]
    batches = [
        (256, "uniform"),
        *itertools.product((4096, 65_536), ("uniform", "zipf")),
    ]
    # A GPU goes over a million rows so fast that a larger table tells more.
    races = [(size, batches) for size in ((10**6,) if track.on_cpu else (10**6, 10**7))]
    races.append(
        (50_000, [(10_000, "uniform"), (15_000, "uniform"), (100_000, "uniform")])
    )
    for size, batches in races:
        rows = _race(track, names, Model("adam", rows=size, bag=1), batches)
        for (num_ids, kind), row in zip(batches, rows, strict=True):
            dense, ours, by_hand, fused = (row[name] for name in names[:4])
            leads = {
                "dense / TrainState": ratio(dense, ours),
                "TrainState / exact": ratio(ours, by_hand),
                "TrainState / adam": ratio(ours, fused),
            }
            labels = {"rows": size, "ids": num_ids, "kind": kind}
            table.rows.append(labels | row | leads)
    return table


def transformer(track: Track) -> Table:
    table = Table(
        "A small transformer with AdamW: the two names over Flax and `jax.jit`"
    )
    for kind in "no table", "table", "tied table":
        table.rows.append({"model": kind} | track.compare_transformers(kind))
    return table


def average(track: Track) -> Table:
    table = Table("Whole steps of Adam with a moving average, on the same table, in ms")
    names, sizes = [OURS, "exact.average", "incremental_update"], (256, 4096)
    rows = _race(track, names, Model("adam", bag=1), [(size,) for size in sizes])
    for num_ids, row in zip(sizes, rows, strict=True):
        lead = ratio(row["incremental_update"], row["exact.average"])
        table.rows.append({"ids": num_ids} | row | {"incremental / exact": lead})
    return table


def precision(track: Track) -> Table:
    table = Table(
        f"16-bit tables, state and gradients: {_NUM_IDS:,} uniform ids, in ms"
    )
    dtypes = "float32", "bfloat16", "float16"
    for optimizer, width in itertools.product(_MAIN_OPTIMIZERS, (16, 64, 128)):
        entries = [
            Entry(OURS, Model(optimizer, width, dtype=d), _NUM_IDS) for d in dtypes
        ]
        row: dict = dict(zip(dtypes, track.race(entries).values(), strict=True))
        row |= {f"{d} / float32": ratio(row[d], row["float32"]) for d in dtypes[1:]}
        table.rows.append({"optimizer": optimizer, "width": width} | row)
    return table


def steps(track: Track) -> Table:
    table = Table("Whole steps: row-wise Adagrad, width 64, 2,048 bags a table, in ms")
    for tables, bag in (1, 1), (1, 20), (26, 1), (26, 20):
        rows = 1_000_000 if tables == 1 else 200_000
        model = Model("rowwise_adagrad", rows=rows, tables=tables, bag=bag)
        batches = [(2048 * bag, kind) for kind in ("uniform", "zipf")]
        timings = _race(track, [OURS, "FBGEMM"], model, batches)
        for (_, kind), row in zip(batches, timings, strict=True):
            cell = {"tables": tables, "rows": rows, "bag": bag, "kind": kind}
            lead = {"FBGEMM / ours": ratio(row["FBGEMM"], row[OURS])}
            table.rows.append(cell | row | lead)
    return table


def bags(track: Track) -> Table:
    table = Table("Whole steps: row-wise Adagrad, width 64, 2,048 bags of 20, in ms")
    kinds = "plain", "weighted", "ragged"
    for ids_kind in "uniform", "zipf":
        models = (Model("rowwise_adagrad", bag=20, bag_kind=kind) for kind in kinds)
        timings = track.race([Entry(OURS, x, 2048 * 20, ids_kind) for x in models])
        row: dict = dict(zip(kinds, timings.values(), strict=True))
        row |= {f"{kind} / plain": ratio(row[kind], row["plain"]) for kind in kinds[1:]}
        table.rows.append({"ids": ids_kind} | row)
    return table


def rows(track: Track) -> Table:
    table = Table("Table size: Adam, width 32, in ms")
    sizes = [10**power for power in range(4, 8)]
    columns = {
        "`so.grad` step, 256 ids": (OURS, 1, 256),
        "`sparsify` step with clipping, 256 ids": ("sparsify", 1, 256),
        f"update, {_NUM_IDS:,} ids": (OURS, 0, _NUM_IDS),
    }
    table.rows += [{"rows": size} for size in sizes]
    for title, (name, bag, num_ids) in columns.items():
        entries = [Entry(name, Model("adam", 32, n, bag=bag), num_ids) for n in sizes]
        timings = list(track.race(entries).values())
        for row, timing in zip(table.rows, timings, strict=True):
            row[title] = timing
        table.notes.append(f"{title}: largest / smallest {ratio(*timings[::-3]):.2f}")
    return table


def ids(track: Track) -> Table:
    table = Table("Many and awkward ids: width 64, as multiples of the first time")
    kinds = ["equal", "stride 16", "stride 256", "stride 4096"]
    batches = [(_NUM_IDS, "uniform"), (10 * _NUM_IDS, "uniform")]
    batches += [(_NUM_IDS, kind) for kind in kinds]
    for optimizer in _MAIN_OPTIMIZERS:
        base, *rest = (r[OURS] for r in _race(track, [OURS], Model(optimizer), batches))
        row = {"optimizer": optimizer, f"{_NUM_IDS:,} uniform, ms": base}
        ratios = (ratio(timing, base) for timing in rest)
        table.rows.append(
            row | dict(zip(["10 times the ids", *kinds], ratios, strict=True))
        )
    return table


def keys(track: Track) -> Table:
    table = Table("`Vocabulary.insert` of 65,536 keys, in ms")
    sizes, kinds = (10**5, 10**6, 10**7), ("uniform", "zipf")
    for state in "known", "new":
        names = "insert", "TorchRec", "TorchRec's lookup"
        models = dict.fromkeys(names, Model("", 1, keys=state))
        models[OURS] = Model("rowwise_adagrad")
        entries = {
            (kind, size, name): Entry(name, replace(model, rows=size), 65_536, kind)
            for kind, size in itertools.product(kinds, sizes)
            for name, model in models.items()
        }
        timings = track.race(list(entries.values()))
        times = {cell: timings.get(entry) for cell, entry in entries.items()}
        for kind, size in itertools.product(kinds, sizes):
            ours, peer, lookup, update = (times[kind, size, name] for name in models)
            table.rows.append(
                {"keys": state, "kind": kind, "slots": size, "insert": ours}
                | {"TorchRec": peer, "its lookup": lookup}
                | {"row-wise Adagrad, width 64": update}
                | {"insert / Adagrad": ratio(ours, update)}
                | {"TorchRec / insert": ratio(peer, ours)}
                | {"its lookup / insert": ratio(lookup, ours)}
                | {"over fewest slots": ratio(ours, times[kind, sizes[0], "insert"])}
            )
    return table


def programs(track: Track) -> Table:
    table = Table("Compiling a whole step: Adam, width 64, 256 ids a table")
    sizes = [(1, 10**4), (1, 10**7), (25, 10**5), (50, 10**5), (100, 10**5)]
    for tables, num_rows in sizes:
        row: dict = {"tables": tables, "rows": num_rows}
        for name in OURS, "sparsify":
            model = Model("adam", rows=num_rows, tables=tables, bag=1)
            seconds, scratch = track.compile(Entry(name, model, 256))
            row |= {f"{name}, s": seconds, f"{name}, scratch bytes": scratch}
        table.rows.append(row)
    return table


SUITES = {
    suite.__name__: suite
    for suite in (
        *(grid, others, pipelines, lazy, exact, average, precision, steps, bags),
        *(rows, ids, keys, programs, transformer, accelerator),
    )
}
