"""Random edits to IR in generic form. The caller keeps those that still verify."""

import re

OP = re.compile(
    r'^ *(?:(?P<result>%\w+)(?P<count>:\d+)? = )?"(?P<name>[\w.]+)"\((?P<operands>[^)]*)\)'
    r"(?P<attributes>(?: <\{.*\}>)?(?: \{.*\})?) : \((?P<operand_types>.*)\) -> "
    r"(?P<result_types>.*)$",
    re.M,
)
LAYOUT = re.compile(
    r"^(#layout\d*) = #kvq_tile.layout<registers = \[(.*)\], lanes = \[(.*)\]>", re.M
)
INTEGERS = [-1, 0, 1, 2, 3, 4, 7, 8, 16, 24, 32, 48, 64, 128, 256, 2**31 - 1, 2**32, 2**62]
EXTENTS = ["?", "0", "1", "2", "3", "16", "48", "64", "272", str(2**31), str(2**62)]
FLOATS = ["0.0", "-1.0", "1.0e-40", "3.0e38"]
SYNONYMS = [
    [
        "bf16",
        "f16",
        "f32",
        "f64",
        "f8E4M3FN",
        "i1",
        "i4",
        "i8",
        "i16",
        "i24",
        "i32",
        "i64",
        "index",
    ],
    ["gfx942", "gfx950", "sm_90", "cpu"],
    ["aos", "soa"],
    ["sum", "min", "max"],
    ["scaled_mfma", "hardware_conversion", "bit_arithmetic", "pair_lut", "byte_permute"],
    ["fp4_shift", "fp8_shift", "passthrough", "pair_lut"],
    ["mfma_16x16x16_f16", "mfma_16x16x32_f16", "mfma_scale_16x16x128_fp4_fp8", "mma_16x8x16_f16"],
]
FORGED_ATTRIBUTES = [
    "kvq_tile.kernels = []",
    'kvq_tile.kernels = ["kvq_store_write"]',
    'kvq_tile.kernels = [], kvq_tile.scratch = #kvq_tile.count<base = 1, factor = 1, tensor = "?",'
    " divisor = 0>",
    'kvq_tile.chip = "gfx950"',
    'kvq_tile.reason = ["forged"]',
    "kvq_tile.streaming",
    'sym_visibility = "private"',
    "columns = 3",
    "inverse",
    "rotate_key",
    "rotate_value",
    "rotate_query",
    "unrotate_output",
    "window = 5",
    "bfloat",
    *(
        f'kvq_tile.lowering = #kvq_tile.lowering<chip = "{chip}", key = {key}, value = {value}, '
        f'instruction = "{instruction}">'
        for chip, key, value, instruction in [
            ("gfx950", "scaled_mfma", "byte_permute", "mfma_16x16x16_f16"),
            ("gfx942", "passthrough", "passthrough", "mfma_16x16x16_f16"),
            ("sm_90", "pair_lut", "pair_lut", "mma_16x8x16_f16"),
        ]
    ),
]


def split_list(text):
    """At the commas outside all brackets."""
    items, depth = [""], 0
    for piece in re.split(r"(->|[<>()\[\]{}]|, )", text):
        depth += (piece in tuple("<([{")) - (piece in tuple(">)]}"))
        if piece == ", " and depth == 0:
            items.append("")
        else:
            items[-1] += piece
    return [item for item in items if item]


def pick(rng, pattern, text):
    return rng.choice(list(re.finditer(pattern, text)))


def pick_op(rng, text):
    """Mostly one of kvq's own."""
    ops = list(OP.finditer(text))
    own = [op for op in ops if op["name"].startswith("kvq")]
    return rng.choice(own if own and rng.random() < 0.8 else ops)


def splice(match, new, group=0):
    return match.string[: match.start(group)] + new + match.string[match.end(group) :]


def edit_op(op, edit):
    return splice(op, edit(op[0]))


def change_number(rng, text):
    def edit(line):
        number = pick(rng, r"(?<=[ <\[])-?\d+(\.\d+(e[+-]\d+)?)?(?=[ ,>\]}])", line)
        return splice(number, rng.choice(FLOATS) if number[1] else str(rng.choice(INTEGERS)))

    if rng.random() < 0.7:
        return edit_op(pick_op(rng, text), edit)
    line = pick(rng, r"(?m)^(?:[#!].*|.*\}> \(\{|.*\}\) \{.*)$", text)
    return splice(line, edit(line[0]))


def change_extent_everywhere(rng, text):
    extent = r"(?:(?<=[<x])(?:{0})(?=[x,])|(?:(?<=size = )|(?<=heads = )|(?<=dim = )){0}\b)"
    old = pick(rng, extent.format(r"(?:\d+|\?)"), text)[0]
    return re.sub(extent.format(re.escape(old)), rng.choice(EXTENTS), text)


def change_type_everywhere(rng, text):
    old = pick(rng, r"(?:tensor|vector|memref)<[\dx?]*\w+(?=[,>])", text)[0]
    part = pick(rng, r"(?<=[<x])(?:\d+|\?)(?=x)|(?<=[<x])(?:bf|f|i)\w+$", old)
    new = rng.choice([*EXTENTS, "1x4"] if part.end() < len(old) else SYNONYMS[0])
    return re.sub(re.escape(old) + r"(?=[,>])", splice(part, new), text)


def change_word(rng, text):
    words = rng.choice(SYNONYMS)
    # MLIR's own parser crashes on an array of index.
    word = r"(?<!array<)(?:\b|(?<=[\d?]x))(?:{})\b"
    old = pick(rng, word.format("|".join(words)), text)
    if rng.random() < 0.3:
        return splice(old, rng.choice(words))
    return re.sub(word.format(old[0]), rng.choice(words), text)


def remove_attribute(rng, text):
    dictionary = pick(rng, r"(?<=<\{).+?(?=\}>)|(?<= \{).+(?=\} : \()", text)
    attributes = split_list(dictionary[0])
    attributes.remove(rng.choice(attributes))
    return splice(dictionary, ", ".join(attributes))


def add_attribute(rng, text):
    end = pick(rng, r'(?m)^.*(?:"kvq|\}\)).*?()(\}?) : \(', text)
    new = rng.choice(FORGED_ATTRIBUTES)
    return splice(end, f", {new}" if end[2] else f" {{{new}}}", 1)


def values_of_type(type_, text):
    """In the last function of `text`."""
    body = re.split(r'"\w+\.func"', text)[-1]
    results = (op["result"] for op in OP.finditer(body) if op["result_types"] == type_)
    return [*filter(None, results), *re.findall(rf"(%\w+): {re.escape(type_)}[,)]", body)]


def replace_operand(rng, text):
    op = pick_op(rng, text)
    operands, types = split_list(op["operands"]), split_list(op["operand_types"])
    index = rng.choice(range(len(operands)))
    operands[index] = rng.choice(values_of_type(types[index], text[: op.start()]))
    return splice(op, ", ".join(operands), "operands")


def swap_operands(rng, text):
    op = pick_op(rng, text)
    pairs = list(zip(split_list(op["operands"]), split_list(op["operand_types"]), strict=False))
    first, second = rng.choice(range(len(pairs))), rng.choice(range(len(pairs)))
    pairs[first], pairs[second] = pairs[second], pairs[first]
    operands, types = (", ".join(column) for column in zip(*pairs, strict=True))
    line = op[0].replace(f"({op['operands']})", f"({operands})")
    return splice(op, line.replace(f": ({op['operand_types']})", f": ({types})"))


def make_operand_opaque(rng, text):
    op = pick_op(rng, text)
    operands, types = split_list(op["operands"]), split_list(op["operand_types"])
    index = rng.choice(range(len(operands)))
    operands[index] = name = f"%made{rng.getrandbits(32)}"
    maker = rng.choice(
        [
            "ub.poison :",
            "builtin.unrealized_conversion_cast to",
            "tensor.empty() :",
            "arith.constant dense<0> :",
            "arith.constant dense<0.0> :",
            "arith.constant 0 :",
        ]
    )
    line = op[0].replace(f"({op['operands']})", f"({', '.join(operands)})")
    return splice(op, f"{name} = {maker} {types[index]}\n{line}")


def delete_op(rng, text):
    op = pick_op(rng, text)
    others = values_of_type(op["result_types"], text[: op.start()])
    text = splice(op, "")
    return (
        re.sub(rf"{op['result']}\b", rng.choice(others), text) if op["result"] and others else text
    )


def duplicate_op(rng, text):
    """The copy takes the op's result wherever it can, and the op's users take the copy's."""
    op = pick_op(rng, text)
    name = f"%copy{rng.getrandbits(32)}"
    first = op[0].replace(op["result"], name, 1) if op["result"] else op[0]
    operands, types = split_list(op["operands"]), split_list(op["operand_types"])
    if op["result_types"] in types and rng.random() < 0.7:
        operands[types.index(op["result_types"])] = name
    return splice(op, f"{first}\n" + op[0].replace(op["operands"], ", ".join(operands), 1))


def nest_op(rng, text):
    op = pick_op(rng, text)
    # In a module's body a region may yield its own result, which breaks MLIR's own canonicalizer.
    if re.match(r" {0,2}\S", op[0]):
        return text
    name, types = f"%nested{rng.getrandbits(32)}", op["result_types"].strip("()")
    results = split_list(types)
    inner = op[0].replace(op["result"], name, 1) if op["result"] else op[0]
    values = ", ".join(f"{name}#{i}" for i in range(len(results))) if op["result"] else ""
    outer = op[0][: op.start("name") - op.start() - 1]
    body = f'{inner}\n"scf.yield"({values}) : ({types}) -> ()'
    return splice(op, f'{outer}"scf.execute_region"() ({{\n{body}\n}}) : () -> ({types})')


def change_layouts(rng, text):
    """One layout, or all in the same way, so that ops which compare them still verify."""
    found = list(LAYOUT.finditer(text))
    sample = rng.choice(found)
    old, new = (rng.choice(f"{sample[2]}, {sample[3]}".strip(", ").split(", ")) for _ in range(2))
    axis, lane, kind = rng.choice("rc"), rng.randrange(5), rng.randrange(5)
    for match in found if rng.random() < 0.6 else [sample]:
        registers, lanes = split_list(match[2]), split_list(match[3])
        count = {a: sum(bit[0] == a for bit in registers + lanes) for a in "rc"}
        if kind == 0 and {old, new} <= {*registers, *lanes}:
            swap = {old: new, new: old}
            registers, lanes = ([swap.get(bit, bit) for bit in bits] for bits in (registers, lanes))
        elif kind == 1:
            rng.shuffle(registers)
        elif kind == 2:
            lanes.insert(0, lanes.pop(lane))
        elif kind == 3 and count[axis]:
            registers.append(f"{axis}{count[axis]}")
        elif kind == 4:
            top = f"{axis}{count[axis] - 1}"
            registers = [bit for bit in registers if bit != top]
            lanes = ["_" if bit == top else bit for bit in lanes]
        rows, columns = (2 ** sum(bit[0] == a for bit in registers + lanes) for a in "rc")
        bits = f"registers = [{', '.join(registers)}], lanes = [{', '.join(lanes)}]"
        text = text.replace(match[0], f"{match[1]} = #kvq_tile.layout<{bits}>")
        text = re.sub(rf"<\d+x\d+(x\w+, {match[1]}>)", rf"<{rows}x{columns}\1", text)
    return text


MUTATIONS = [
    change_number,
    change_extent_everywhere,
    change_type_everywhere,
    change_word,
    remove_attribute,
    add_attribute,
    replace_operand,
    swap_operands,
    make_operand_opaque,
    delete_op,
    duplicate_op,
    nest_op,
    *[change_layouts] * 4,
]


def mutate(rng, text):
    """`text` itself where the mutation finds nothing to choose from."""
    try:
        return rng.choice(MUTATIONS)(rng, text)
    except IndexError:
        return text
