#!/bin/sh
# Makes the virtual environment in which the benchmarks run the other toolkits.
#
#     sh experiments/speed/make_peers.sh FOLDER        (then pass --peers=FOLDER/bin/python)
set -eu

"${PYTHON:-python3}" -m venv "${1:?Give the folder to make.}"
"$1/bin/pip" install torch==2.13.0 ctranslate2 transformers sentencepiece \
    configargparse pyonmttok pyahocorasick rapidfuzz six fasttext-wheel spacy sacrebleu \
    tensorboard pyyaml
# Its own requirements would bring back a torch of 2024, which is not the one to compare with.
"$1/bin/pip" install --no-deps OpenNMT-py==3.5.1
