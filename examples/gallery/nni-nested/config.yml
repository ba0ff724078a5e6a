authorName: default
experimentName: valley
trialConcurrency: 2
maxExecDuration: 30m
maxTrialNum: 12
trainingServicePlatform: local
searchSpacePath: search_space.json
useAnnotation: false
tuner:
  builtinTunerName: Random
assessor:
  builtinAssessorName: Medianstop
  classArgs: {optimize_mode: maximize, start_step: 2}
trial:
  command: python3 trial.py
  codeDir: src
  gpuNum: 0
