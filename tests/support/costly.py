"""Constraints that crash the libraries that compile them, or slow every stream."""


def chained_schema(links):
    definitions = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(links)}
    return {"$defs": {**definitions, f"d{links}": {"type": "integer"}}, "$ref": "#/$defs/d0"}


def chained_grammar(links):
    rules = "".join(f"r{index}: r{index + 1}\n" for index in range(links))
    return f'start: r0\n{rules}r{links}: "a"\n'


CRASHING = [
    {"guided_json": chained_schema(20_000)},
    {"guided_json": chained_schema(3_000)},
    {"guided_grammar": chained_grammar(20_000)},
]
SLOW = [
    {"guided_grammar": "start: s\ns: s s | s s s | /[a-z]/"},
    {"guided_regex": "a?" * 50_000},
]
