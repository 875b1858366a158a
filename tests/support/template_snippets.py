"""Small templates that try the language: written ones, and random ones from a seed."""

import random

VARIABLES = {
    "text": " Straße \u00a0ΟΔΟΣ, it's <b>\n潮 🌊\t",
    "word": "a,b,,c",
    "empty": "",
    "count": 3,
    "ratio": 0.1,
    "nothing": None,
    "numbers": [3, 1, 2.5, -7],
    "names": ["b", "A", "a", "É"],
    "schema": {"type": "array", "items": {"n": 1}, "pop": 2, "_x": [True, None], "": 1e22},
    "people": [{"name": "Ib", "age": 30}, {"name": "al", "age": 30}, {"name": "Bo", "age": 4}],
}

_EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, 7 // -2, -7 % 3, 7.5 // 2, -7.5 % 2, 2 ** 3 ** 2, 2 ** -1, -2 ** 2, +true
1e16, 1e15, 1e-4, 1e-5, 0.1 + 0.2, -0.0, 1.5e300, 5e-324, 123456789.125, 1_000, 0x1f, 0b11, 0o17
1 < 2 < 3, 1 < 3 < 2, 1 == 1.0, true == 1, [1, 2] < [1, 3], (1, 2) == [1, 2], 'a' < 'B'
9007199254740993 == 9007199254740992.0, {'a': 1, 'b': 2} == {'b': 2, 'a': 1}, missing == missing
0 or '' or none, 1 and 'x', not missing, 'a' if 0, 'a' if 0 else 'b' if 0 else 'c'
'a' 'b' ~ 1 ~ none ~ missing ~ [1], 'ab' * 2, 2 * [0], (1,) + (2,), (), {1: 2, true: 3}
'\x41\u00e9\U0001F30A\101\q\'', "it's", 'a"b\'c', '\0\a\x7f\xa0\xad\u200b'
text, schema, people, nothing, missing
text[1], text[-2], text[99], text[2:9], text[::-1], text[-3:], text[8:2:-2], text | length
numbers[-1], numbers[4], numbers[1:], numbers[::-1], numbers[:-9], numbers.0, people.1.name
schema.type, schema['items'], schema.items is callable, schema.pop, schema['pop'], schema._x
nothing.x, count.x, word.x, word['upper'](), word.zfill is defined, numbers.append is defined
'a' in word, 'x' not in word, 2.5 in numbers, 'type' in schema, 1 in missing
text.strip(), text.lstrip(' S'), text.rstrip('\t🌊 '), text | trim, none | trim, 'xax' | trim('x')
text.split(), text.split(none, 2), text.rsplit(none, 1), word.split(','), word.rsplit(',', 1)
''.split(), ''.split(','), word.split(sep=',', maxsplit=1), 'a\r\nb\x85c\n'.splitlines(true)
word.partition(','), word.rpartition('x'), word.removeprefix('a,'), word.removesuffix('x')
word.startswith(('x', 'a')), word.endswith(',', 0, 2)
text.find('潮'), word.rfind(','), word.count(',')
word.replace(',', '--', 2), 'ab'.replace('', '.'), 121 | replace(1, 3), '-'.join(names)
text.upper(), text.lower(), text.title(), text | title, 'ǆa İ' | capitalize, 'ﬁn ß'.title()
'12'.isdigit(), ''.isdigit(), 'é'.isalpha(), ' \n'.isspace(), 'a1'.islower(), 'A' is upper
'%s=%d %5.2f|%-4s|%03d %r%%' % ('a', 2.9, 0.125, 'é', -5, 'b')
'%(type)s' % schema, '%s' | format([1])
'{} {{}} {}'.format(1, 'a'), '{1}{0}{x}'.format(1, 2, x=none)
schema.get('type'), schema.get('x'), schema.get('x', 1)
schema.keys() | list, schema.values() | list
schema.items() | list, schema | items | list, missing | items | list
dict(schema, a=1), dict([(1, 2)])
numbers.index(1), names.count('a'), range(3) | list, range(9, 0, -4) | list, range(5)[1:] | list
schema | tojson, text | tojson, text | tojson(true), [(), {}, 1e-7, '\x01\x7f'] | tojson
schema | tojson(indent=2), people | tojson(indent='\t', sort_keys=true), [1] | tojson(indent=0)
{1: 2, none: 3, 1.5: 4} | tojson(separators=(',', ':')), ('inf' | float) | tojson
missing | default('d'), '' | default('d'), '' | d('d', true), none | default(1), missing | length
' 12 ' | int, '1.9' | int, 'x' | int(7), none | int, '1_0' | float, '0x1' | float, -2.5 | abs
2.5 | round, 2.675 | round(2), 2.1 | round(0, 'ceil'), 3 | round, ratio | string
'a\n\nb\n' | indent, 'a\n\nb' | indent('> ', true, true)
'<a>' + '<b>' | safe, '<a>' ~ '<b>' | safe, ('<' | safe | trim) + '&', '<\'' | e | e
names | sort, names | sort(true, true), people | sort(attribute='age,name'), schema | dictsort
names | unique | list, numbers | max, names | min, people | sum('age'), [] | max
numbers | reverse | list
names | join, people | join(', ', 'name'), names | first, names | last, [] | first, word | list
people | selectattr('age', 'gt', 5) | map(attribute='name') | map('upper') | list
people | rejectattr('x') | map(attribute='x.y', default=0) | list
numbers | reject('in', [1, 3]) | list
[] | select is true, 'yes' if [] | select, none | map('x') | list, [0, 1] | select | first
missing is iterable, missing is sequence, schema is sequence, none is iterable, true is number
true is integer, 1 is true, 3 is odd, 9 is divisibleby 3, none is sameas none, 1 is not sameas true
range(*[1, 3]) | list, dict(a=1, **{'b': 2}), namespace(a=1)
strftime_now('%d %b %Y, %A %-d %B %H:%M:%S.%f %j %z%Z%% é')
missing.x
missing + 1
'a' + 1
'a' + none
1 / 0
1 < 'a'
1 in 'a'
none | length
nothing[1:]
missing | tojson
names | map('upper') | length
numbers.append(1)
schema.update({})
word.split('')
word | trim(1, 2)
range(100001)
raise_exception('Roles must alternate')
'%s %s' % 1
{[]: 1}
007
1 +
"""

WRITTEN = [f"{{{{ {line} }}}}" for line in _EXPRESSIONS.strip().split("\n")] + [
    "a\n  {% if true %}\n  b\n  {% endif %}\n  {# c #}\n  {{ 'd' }}\ne\n\n",
    "a \n {%- if true -%} \n b {%+ endif +%}\n {{- 1 -}} \n {#- c -#} \n  {%+ if 1 %}d{% endif %}",
    "a\r\n\u00a0{% if true %}\r\nb\rc{{ 'd\r\ne' }}{% endif %} {% if 1: %}f{% endif %}\r\n",
    "  {% raw %}\n{{ a }} {% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d",
    "{{ {'a': {'b': 1}} }} {{ '}}' }} {{ '%}' }} { } #} %}",
    "{% for n in names %}{{ loop.index, loop.revindex0, loop.first, loop.last }}{% endfor %}",
    "{% for n in names %}{{ loop.previtem }}<{{ loop.nextitem }}{{ loop.cycle(1, 2) }}{% endfor %}",
    "{% for p in people if p.age > 5 %}{{ loop.length, loop.changed(p.age) }}{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ a, b, c }}{% endfor %}{% set d, e = 1, 2 %}{{ d + e }}",
    "{% for n in [] %}a{% else %}b{% endfor %}{% for n in [1] %}{% break %}{% else %}c{% endfor %}",
    "{% for n in numbers %}{% if n == 1 %}{% continue %}{% elif n < 0 %}{% break %}{% endif %}"
    "{{ n }}{% endfor %}",
    "{% set s = namespace(on=true) %}{% for n in names if s.on %}{{ n }}{% set s.on = false %}"
    "{% endfor %}",
    "{% for n in numbers %}{{ count }}{% set count = n %}{{ count }}{% endfor %}{{ count }}",
    "{% for n in [1, 2] %}{{ x }}{% if n == 1 %}{% set x = 5 %}{% endif %}{% endfor %}{{ x }}",
    "{% for n in [1] %}[{{ count }}]{% endfor %}{% set count = 9 %}{{ count }}",
    "{% macro m(a, b=a ~ '!') %}{{ a, b, late }}{% endmacro %}{% set late = 1 %}{{ m(1) }}"
    "{{ m(b=2) | upper }}",
    "{% macro down(n) %}{{ n }}{{ down(n - 1) if n }}{% endmacro %}{{ down(3) }}",
    "{% macro m() %}{{ n }}{% endmacro %}{% for n in [1] %}[{{ m() }}]{% endfor %}",
    "{% set x | trim | upper %} a{% set y = 1 %} {% endset %}[{{ x }}{{ y }}]",
    "{% filter upper %}a{% endfilter %}{% with count = 1, b = count %}{{ count, b }}{% endwith %}",
    "{% generation %}{% set x = 1 %}a{% endgeneration %}[{{ x }}]",
    "{% set g = names | select %}{{ g | first }}{{ g | list }}{{ g | list }}",
    "{% if false %}{{ 1 | no_such_filter }}{% endif %}a",
    "{{ 1 | no_such_filter }}",
    "{% set schema.type = 1 %}",
    "{% for a, b in [[1]] %}{% endfor %}",
    "{% macro m() %}{% endmacro %}{{ m(1) }}",
    "{% if true %}a",
    "{% for n in names %}{% endif %}",
    "{% endfor %}",
    "{% break %}",
    "{{ 'a }}",
    "{# a",
]

_CONSTANTS = "0 1 2 -1 2.0 true none '' ',' 'a' 'age' [] [1,'a'] (2,1)"
_ATOMS = [*VARIABLES, "missing", "x", "y", *_CONSTANTS.split()]
_OPERATORS = [*str.split("+ - * / // % ~ == != < >= in and or"), "not in"]
# Each @ becomes an atom.
_POSTFIXES = str.split("""
    [@] [@:@] [::@] .type .name .strip() .lstrip(@) .split(@) .rsplit(@,@) .startswith(@)
    .endswith(@,@) .find(@,@,@) .count(@) .replace(@,@) .partition(@) .splitlines() .title()
    .join(@) .get(@) .index(@) |length |list |string |trim |tojson |tojson(@,1) |first |last
    |join(@) |default(@,@) |int |float |abs |round(1) |upper |capitalize |title |indent(@) |sort
    |sort(attribute=@) |dictsort |items|list |reverse|list |unique|list |min |max |sum |safe
    |select|list |reject('eq',@)|list |map(attribute=@)|list |map('string')|list |replace(@,@)
""")
_TESTS = str.split("defined none string mapping iterable sequence number integer odd lower true")


def _expression(rng, depth):
    def inner():
        return _expression(rng, depth - 1)

    kind = rng.randrange(10) if depth > 0 else 0
    if kind < 2:
        return rng.choice(_ATOMS)
    if kind < 4:
        return f"({inner()} {rng.choice(_OPERATORS)} {inner()})"
    if kind < 8:
        first, *rest = rng.choice(_POSTFIXES).split("@")
        # Never a constant: Jinja works those out beforehand, and then overlooks a bad slice.
        filled = "".join(rng.choice(_ATOMS) + piece for piece in rest)
        return f"((nothing or {inner()}){first}{filled})"
    if kind < 9:
        return f"({inner()} is {rng.choice(_TESTS)})"
    return rng.choice(["({} if {} else {})", "[{}, {{'k': {}}}, {}]"]).format(
        inner(), inner(), inner()
    )


def _statements(rng, depth):
    def tag(words):
        before, after = rng.choices(["", "", " ", "\n", " \n\t", ".\n "], k=2)
        left, right = rng.choices(["", "", "-", "+"], k=2)
        return f"{before}{{%{left} {words} {right}%}}{after}"

    def block(opening, closing):
        return tag(opening) + _statements(rng, depth - 1) + tag(closing)

    def statement():
        name, other = rng.choices(["x", "y", "count"], k=2)
        makers = [
            lambda: f"{{{{{rng.choice(['', '-'])} {name} {rng.choice(['', '-'])}}}}}",
            lambda: tag(f"set {name} = {rng.choice([other + ' ~ 1', '7'])}"),
            lambda: "{{ m(5) if m is defined }}",
            lambda: tag("").replace("%", "#"),
            lambda: block(f"if {name}", "else") + block("if 1", "endif") + tag("endif"),
            lambda: block(f"for {name} in [0, 1]{rng.choice(['', ' if ' + other])}", "endfor"),
            lambda: block(f"macro m({name})", "endmacro").replace("m(5)", "5"),
            lambda: block(f"set {name}", "endset"),
            lambda: block(f"with {name} = {other}", "endwith"),
            lambda: block("generation", "endgeneration"),
        ]
        return rng.choice(makers if depth > 0 else makers[:4])()

    return "".join(statement() for _ in range(rng.randrange(1, 4)))


def random_snippets(seed, count):
    """Expressions on mixed kinds of values, and statements that try scopes and white space."""
    rng = random.Random(seed)
    return [
        _statements(rng, 2) if i % 4 == 0 else f"{{{{ [{_expression(rng, i % 4)}] }}}}"
        for i in range(count)
    ]
