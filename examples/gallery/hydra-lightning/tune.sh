#!/bin/sh
python src/train.py hparams_search=width "$@"
