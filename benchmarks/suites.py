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
_WIDTHS = 16, 64, 75, 128
_BATCHES = list(itertools.product((4096, 65_536), ("uniform", "zipf")))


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


def example(track: Track) -> Table:
    table = Table("The whole step of the README's example, in ms")
    same = Model("adamw", 32, bag=1)
    models = dict.fromkeys(("example", "dense example", "torch AdamW"), same)
    models["torch SparseAdam"] = replace(same, optimizer="lazy adam")  # other results
    batches = [(256, "uniform"), *_BATCHES]
    timings = track.race(
        [Entry(*x, *batch) for x in models.items() for batch in batches]
    )
    for batch in batches:
        row = {x[0]: timings.get(Entry(*x, *batch)) for x in models.items()}
        leads = {f"{x} / ours": ratio(row[x], row["example"]) for x in list(row)[1:]}
        table.rows.append({"ids": batch[0], "kind": batch[1]} | row | leads)
    return table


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


def _over_base(
    track: Track, table: Table, base: tuple[str, Model], others: dict[str, tuple]
) -> None:
    """Adds a row for each of `others`, with its times over those of `base`.

    All are pairs of a contender and a model.
    """
    pairs = base, *others.values()
    entries = {
        pair: [Entry(pair[0], pair[1], *batch) for batch in _BATCHES] for pair in pairs
    }
    timings = track.race(list(itertools.chain(*entries.values())))
    for name, pair in others.items():
        row: dict = {"work": name, "over": base[1].optimizer, "width": base[1].width}
        for own, other in zip(entries[pair], entries[base], strict=True):
            column = f"{own.num_ids:,} {own.kind}"
            row[column] = ratio(timings.get(own), timings.get(other))
        table.rows.append(row)


def pipelines(track: Track) -> Table:
    table = Table("One update of 1,000,000 rows, over that of an optimizer of ours")
    like_adam = "lazy(adamw)", "lazy(yogi)", "ftrl", "smart_decay_adam"
    bases = {
        "adam": (*like_adam, "adamw as a chain", "clip, lazy(adamw)"),
        "adagrad": ("adagrad, max_row_norm", "clip, adagrad"),
        "rowwise_adagrad": ("counter_halflife",),
    }
    for (base, names), width in itertools.product(bases.items(), _WIDTHS):
        others = {name: (OURS, Model(name, width)) for name in names}
        _over_base(track, table, (OURS, Model(base, width)), others)
    return table


def waiting(track: Track) -> Table:
    table = Table("AdamW with dense results on 1,000,000 rows, over `so.adam`")
    for width in _WIDTHS:
        update, by_hand = Model("adamw", width), Model("exact.adamw", width)
        others = {"update, by hand": (OURS, by_hand), "update": ("TrainState", update)}
        _over_base(track, table, (OURS, Model("adam", width)), others)
        step = Model("adam", width, bag=1)
        others = {"step, by hand": ("exact.adamw", step), "step": ("TrainState", step)}
        _over_base(track, table, (OURS, step), others)
    return table


def lazy(track: Track) -> Table:
    table = Table(
        "`lazy(optax.adamw)` against `torch.optim.SparseAdam`: width 64, in ms"
    )
    batches = _BATCHES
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


def scaling(track: Track) -> Table:
    table = Table("Whole steps on a sharded table, with 1,024 ids for each device")
    counts = 8, 16, 32, 64
    for devices, row in zip(
        counts, track.on_many_devices("compare", counts), strict=True
    ):
        table.rows.append({"devices": devices} | row)
    table.notes.append("Bytes are for one device, in multiples of its batch's rows.")
    table.notes.append("All devices share this CPU: a time is the sum of their work.")
    return table


def collectives(track: Track) -> Table:
    table = Table("Whole steps on 26 tables that are sharded over 4 devices")
    counts = 128, 4096
    rows = track.on_many_devices("compare_tables", counts)
    for num_ids, row in zip(counts, rows, strict=True):
        table.rows.append({"ids for each table and device": num_ids} | row)
    return table


def keyed(track: Track) -> Table:
    table = Table("Whole steps on 26 tables, with 2,048 raw keys or row numbers each")
    counts = 1, 4
    for devices, row in zip(
        counts, track.on_many_devices("compare_keyed", counts), strict=True
    ):
        table.rows.append({"devices": devices} | row)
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
    table = Table("16-bit tables, state and gradients, over float32")
    for optimizer, width, bag in itertools.product(
        _MAIN_OPTIMIZERS, (16, 64, 128), (0, 1)
    ):
        model, work = Model(optimizer, width, bag=bag), "step" if bag else "update"
        halves = "bfloat16", "float16"
        others = {f"{x} {work}": (OURS, replace(model, dtype=x)) for x in halves}
        _over_base(track, table, (OURS, model), others)
    return table


def int8(track: Track) -> Table:
    table = Table("Whole steps of a `TrainState` with an int8 table, over float32")
    for optimizer, width in itertools.product(
        ("rowwise_adagrad", "adamw"), (32, 64, 128)
    ):
        model = Model(optimizer, width, bag=1)
        others = {"int8 step": ("int8 state", model)}
        _over_base(track, table, ("float32 state", model), others)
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


def serving(track: Track) -> Table:
    table = Table("Bags of 20 ids, by offsets, in 1,000,000 quantized rows, in ms")
    peers = "torch quantized", "FBGEMM quantized"
    batches = list(itertools.product((128 * 20, 4096 * 20), ("uniform", "zipf")))
    for bits, width in itertools.product((8, 4), (32, 64, 128)):
        model = Model("", width, bag=20, bits=bits)
        rows = _race(track, ["quantized", *peers, "float32"], model, batches)
        for (num_ids, kind), row in zip(batches, rows, strict=True):
            ours = row["quantized"]
            leads = {f"{x} / ours": ratio(row[x], ours) for x in list(row)[1:]}
            labels = dict(bits=bits, width=width, bags=num_ids // 20, kind=kind)
            table.rows.append(labels | row | leads)
    for bits, bags in itertools.product((8, 4), (128, 4096)):
        rows = [x for x in table.rows if (x["bits"], x["bags"]) == (bits, bags)]
        for name in *peers, "float32":
            table.summarize(f"{name} / ours", rows, f"{bits} bits, {bags:,} bags: ")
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


def rules(track: Track) -> Table:
    table = Table("Compiling one rule to machine code, in ms")
    names = *_MAIN_OPTIMIZERS, "smart_decay_adam", "exact.adamw"
    shapes = list(itertools.product((64, 75), ("float32", "bfloat16")))
    for name in names if track.is_native else ():
        times = {
            f"width {width}, {dtype}": track.compile_rule(
                Model(name, width, dtype=dtype)
            )
            for width, dtype in shapes
        }
        table.rows.append({"optimizer": name} | times)
    return table


SUITES = {
    suite.__name__: suite
    for suite in (
        *(example, grid, others, pipelines, lazy, exact, waiting, average, precision),
        *(steps, bags, rows, ids, keys, programs, rules, transformer, scaling),
        *(collectives, keyed, int8, serving, accelerator),
    )
}
