"""The least that translates with CTranslate2. For the peers' Python.

python ct2_translate.py MODEL BEAM BATCH_SIZE INTER_THREADS INTRA_THREADS OUTPUT < INPUT
"""

import sys
from pathlib import Path

import ctranslate2
import sentencepiece


class Translator:
    def __init__(self, model: str, compute_type: str, inter: int, intra: int) -> None:
        self._pieces = sentencepiece.SentencePieceProcessor(f"{model}/spiece.model")
        self._model = ctranslate2.Translator(
            model, compute_type=compute_type, inter_threads=inter, intra_threads=intra
        )

    def translate(
        self, lines: list[str], beam: int, batch_size: int, max_length: int = 256
    ) -> list[str]:
        """Given all the lines at once, it sorts them by length and shares out the batches."""
        results = self._model.translate_batch(
            [[*pieces, "</s>"] for pieces in self._pieces.encode(lines, out_type=str)],
            max_batch_size=batch_size,
            beam_size=beam,
            length_penalty=1,
            max_decoding_length=max_length,
        )
        best = ([piece for piece in r.hypotheses[0] if piece != "<unk>"] for r in results)
        return [self._pieces.decode(pieces) for pieces in best]


def main(model: str, beam: str, batch_size: str, inter: str, intra: str, output: str) -> None:
    translator = Translator(model, "float32", int(inter), int(intra))
    outputs = translator.translate([line.strip() for line in sys.stdin], int(beam), int(batch_size))
    Path(output).write_text("".join(f"{line}\n" for line in outputs), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
