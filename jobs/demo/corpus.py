"""Made-up conversations for the bundled teacher to learn: little stories, facts and sums."""

from random import Random

Conversation = list[dict[str, str]]


def choices(text: str) -> list[str]:
    return text.split("|")


NAMES = choices("Ada|Ben|Cleo|Dev|Elif|Femi|Gus|Hana|Ivo|Juno|Kai|Lena|Milo|Nia|Omar|Pia|Zoë")
SOUNDS = {
    "cat": "meow",
    "dog": "woof",
    "cow": "moo",
    "duck": "quack",
    "frog": "croak",
    "sheep": "baa",
    "mouse": "squeak",
    "bee": "buzz",
}
HEROES = [*SOUNDS, *choices("fox|robot|dragon|rabbit|turtle|bear|pirate|wizard|sailor|baker")]
TRAITS = choices("brave|shy|clever|sleepy|kind|curious|tiny|proud|gentle|noisy|careful|cheerful")
PLACES = choices("forest|harbour|desert|garden|village|library|castle|meadow|lighthouse|market")
THINGS = choices("key|map|lantern|kite|drum|book|coin|feather|bell|hat|boat|letter|shell|cake")
TIMES = choices("One morning|One night|One rainy day|One cold evening|Early in spring|At noon")
SPOTS = choices("under a stone|behind a door|in the grass|by the river|up a tree|inside a box")
COLOURS = choices("red|blue|green|yellow|silver|golden|white|purple")
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Italy": "Rome",
    "Egypt": "Cairo",
    "Norway": "Oslo",
    "Canada": "Ottawa",
    "Spain": "Madrid",
    "Ghana": "Accra",
    "Iceland": "Reykjavík",
    "Colombia": "Bogotá",
}
OPPOSITES = {"hot": "cold", "big": "small", "fast": "slow", "day": "night", "wet": "dry"}
LISTS = {"colours": COLOURS, "animals": list(SOUNDS), "places": PLACES, "names": NAMES}
INSTRUCTIONS = choices("You are a helpful assistant.|Answer briefly.|Be kind and clear.")

STORY_REQUESTS = [
    "Tell me a story about a {hero}.",
    "Tell me a short story about a {hero} and a {thing}.",
    "Write a little tale about a {trait} {hero}.",
    "Can you make up a story set in a {place}?",
    "Tell me a story.",
]
# A story takes one sentence from each of these, in order.
STORY_BEATS = [
    [
        "Once upon a time, a {trait} {hero} named {name} lived near the {place}.",
        "There was once a {trait} {hero} called {name}, who loved the {place}.",
        "{name} was a {trait} {hero} from the old {place}.",
        "Far away, in a quiet {place}, lived {name} the {hero}.",
    ],
    [
        "{time}, {name} found a {colour} {thing} {spot}.",
        "{time}, the wind brought a {colour} {thing} to the {place}.",
        "{time}, the {hero} saw a {thing} {spot}.",
    ],
    [
        '"Who lost this {thing}?" asked {name}.',
        "Nobody knew where the {thing} had come from.",
        "It was too heavy to carry alone.",
        "{name} had never seen such a fine {thing}.",
    ],
    [
        "Then {friend} the {helper} came to help.",
        "So {name} went to ask {friend}, a wise {helper}.",
        '"It is mine!" cried a {helper} named {friend}.',
    ],
    [
        "Together they took the {thing} home, and they were friends ever after.",
        "{name} gave the {thing} to {friend}, and both were glad.",
        "They shared the {thing}, and the whole {place} cheered.",
        "That night the {hero} slept well. The end.",
    ],
]


def favour_first(random: Random, options: list[str]) -> str:
    """Earlier options are likelier, which gives the teacher uneven odds to learn."""
    return random.choices(options, [1 / (rank + 1) for rank in range(len(options))])[0]


def story(random: Random) -> tuple[str, str]:
    cast = {
        "hero": random.choice(HEROES),
        "helper": favour_first(random, HEROES),
        "name": favour_first(random, NAMES),
        "friend": random.choice(NAMES),
        "trait": favour_first(random, TRAITS),
        "place": random.choice(PLACES),
        "thing": random.choice(THINGS),
        "time": favour_first(random, TIMES),
        "spot": favour_first(random, SPOTS),
        "colour": favour_first(random, COLOURS),
    }
    told = " ".join(favour_first(random, beat) for beat in STORY_BEATS)
    return random.choice(STORY_REQUESTS).format(**cast), told.format(**cast)


def fact(random: Random) -> tuple[str, str]:
    country, city = random.choice(list(CAPITALS.items()))
    animal, sound = random.choice(list(SOUNDS.items()))
    word, opposite = random.sample(random.choice(list(OPPOSITES.items())), 2)
    capital = [f"The capital of {country} is {city}.", f"It is {city}.", f"{city}."]
    question, answers = random.choice(
        [
            (f"What is the capital of {country}?", capital),
            (f"Which country is {city} in?", [f"{city} is in {country}.", f"In {country}."]),
            (f"What does a {animal} say?", [f'A {animal} says "{sound}".', f'It says "{sound}".']),
            (f"What is the opposite of {word}?", [f"The opposite of {word} is {opposite}."]),
        ]
    )
    return question, favour_first(random, answers)


def sum_or_count(random: Random) -> tuple[str, str]:
    a, b = random.randint(1, 9), random.randint(1, 9)
    if random.random() < 0.2:
        return f"Count to {a}.", ", ".join(str(n + 1) for n in range(a)) + "."
    answers = [f"{a} plus {b} is {a + b}.", f"{a} + {b} = {a + b}"]
    return f"What is {a} plus {b}?", favour_first(random, answers)


def small_talk(random: Random) -> tuple[str, str]:
    kind, members = random.choice(list(LISTS.items()))
    first, second, third = random.sample(members, 3)
    name = random.choice(NAMES)
    return random.choice(
        [
            (f"Name three {kind}.", f"Here are three {kind}: {first}, {second} and {third}."),
            (f"List some {kind}.", f"- {first}\n- {second}\n- {third}"),
            (f"Hello, my name is {name}.", f"Hello, {name}! Would you like a story?"),
            ("Thank you!", favour_first(random, ["You are welcome.", "Any time!", "Gladly."])),
        ]
    )


def conversation(random: Random) -> Conversation:
    messages = []
    if random.random() < 0.15:
        messages.append({"role": "system", "content": random.choice(INSTRUCTIONS)})
    for _ in range(random.choice([1, 1, 2, 3])):
        exchange = random.choices([story, fact, sum_or_count, small_talk], [3, 4, 3, 2])[0]
        question, answer = exchange(random)
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    return messages
