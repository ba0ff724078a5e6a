#!/bin/sh
python train.py -m hydra/sweeper=tunequeue hydra.sweeper.n_trials=20 \
    'lr=tag(log, interval(1e-3, 3e-1))' 'optimizer=glob(*)' 'epochs=range(3, 6)' \
    hydra.sweeper.metric=val_loss hydra.sweeper.pruner=median "$@"
