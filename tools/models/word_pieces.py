"""A made-up byte-level vocabulary whose trie is about as bushy as a real one's."""

import random
import string
from collections.abc import Iterator

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

ONSETS = ["", *"bcdfghjklmnprstvwyz", *"bl br ch cl cr dr fl fr gr pl pr qu sc sh sp st str th tr".split()]
VOWELS = [*"aaeeeiioou", *"ai ea ee ie io oo ou y".split()]
CODAS = ["", "", "", *"dlmnrst", *"ck ct ll nd ng nt rd ss st".split()]
ALPHABETS = ["абвгдежзиклмнопрстуя", "αβγδεηικλμνοπρστ", "aàéèeíoöüçnñrstl", "".join(map(chr, range(0x4E00, 0x5600)))]
# JSON's own marks are common in the text that real tokenizers learn from.
MARKS = string.punctuation + '""",,::{}[]\n\n'


def word(rng: random.Random) -> str:
    syllables = (rng.choice(ONSETS) + rng.choice(VOWELS) + rng.choice(CODAS) for _ in range(rng.randint(1, 4)))
    text = "".join(syllables)[: rng.randint(2, 12)]
    text = rng.choices([text, text.capitalize(), text.upper()], [14, 5, 1])[0]
    return rng.choices([" ", "", "_", ".", "("], [11, 6, 1, 1, 1])[0] + text


def foreign_word(rng: random.Random) -> str:
    return rng.choice(["", " "]) + "".join(rng.choices(rng.choice(ALPHABETS), k=rng.randint(1, 4)))


def marks(rng: random.Random) -> str:
    return rng.choice(["", " "]) + "".join(rng.choices(MARKS, k=rng.randint(2, 4)))


def pieces() -> Iterator[str]:
    """Without end, and with repeats. The first two are for the start and the end of a text."""
    yield from ["<s>", "</s>", *string.ascii_letters, *string.punctuation, "\t"]
    yield from (f"{number:0{width}}" for width in (1, 2, 3) for number in range(10**width))
    yield from (start + " " * spaces for start in (" ", "\n", "\n\n") for spaces in range(32))
    rng = random.Random(0)
    while True:
        yield rng.choices([word, foreign_word, marks], [82, 14, 4])[0](rng)


def word_piece_tokenizer(size: int) -> Tokenizer:
    """Every token is whole characters. It has no merges, so it encodes a text character by character."""
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary: dict[str, int] = {}
    source = pieces()
    while len(vocabulary) < size:
        [(spelling, _)] = byte_level.pre_tokenize_str(next(source))
        vocabulary.setdefault(spelling, len(vocabulary))
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = byte_level
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
