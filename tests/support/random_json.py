"""Random JSON values and schemas, over few keys and scalars so that they often meet."""

KEYS = ["a", "b", "ab"]
SCALARS = [None, True, False, 0, 1, 2, -3, 6, 0.5, 2.5, "", "a", "b", "ab", "é\n", "2020-02-29"]


def random_value(rng, depth=2):
    kind = rng.random() * (1 if depth else 0.5)
    if kind < 0.5:
        return rng.choice(SCALARS)
    if kind < 0.7:
        return [random_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return {key: random_value(rng, depth - 1) for key in [*KEYS, "c"] if rng.random() < 0.4}


def random_schema(rng, depth=2, in_value=False, recursive=True):
    if in_value and rng.random() < 0.12:
        return rng.choice([True, False, {"$ref": "#"} if recursive else {}])
    inner = lambda: random_schema(rng, depth - 1, True, recursive)  # noqa: E731
    beside = lambda: random_schema(rng, depth - 1, in_value, recursive)  # noqa: E731
    some_keys = lambda: [key for key in KEYS if rng.random() < 0.5]  # noqa: E731
    types = ["null", "boolean", "integer", "number", "string", "array", "object"]
    number = lambda: rng.choice([-3, 0, 0.5, 1, 2, 2.5])  # noqa: E731
    makers = {
        "type": lambda: rng.sample(types, rng.randint(1, 2)),
        "enum": lambda: [random_value(rng, 1) for _ in range(3)],
        "const": lambda: random_value(rng, 1),
        "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        "pattern": lambda: rng.choice(["^a", "b$", "^[ab]*$", "^.$", "é"]),
        "format": lambda: "date",
        "required": some_keys,
        "dependentRequired": lambda: {rng.choice(KEYS): some_keys()},
        **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], number),
        **{
            end + thing: lambda: rng.randint(0, 2)
            for end in ("min", "max")
            for thing in ("Length", "Items", "Properties")
        },
    }
    nesting = {
        "properties": lambda: {key: inner() for key in some_keys()},
        "patternProperties": lambda: {rng.choice(["^a", "b"]): inner()},
        "prefixItems": lambda: [inner() for _ in range(rng.randint(1, 2))],
        "dependentSchemas": lambda: {rng.choice(KEYS): beside()},
        "propertyNames": lambda: rng.choice([{"maxLength": 1}, {"pattern": "^a"}, {"enum": KEYS}]),
        **dict.fromkeys(["additionalProperties", "items", "contains"], inner),
        **dict.fromkeys(["unevaluatedProperties", "unevaluatedItems"], inner),
        **dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [beside(), beside()]),
        **dict.fromkeys(["not", "if"], beside),
    }
    names = rng.sample(sorted(makers), rng.randint(0, 1) if depth else rng.randint(1, 2))
    names += rng.sample([*nesting, "oneOf", "not", "properties"], 2) if depth else []
    schema = {name: (makers | nesting)[name]() for name in names}
    if "if" in schema:
        schema |= {"then": beside(), "else": beside()}
    return schema
