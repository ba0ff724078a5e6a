experimentName: smoothing
searchSpace:
  alpha: {_type: uniform, _value: [0.05, 0.9]}
  trend: {_type: loguniform, _value: [0.01, 0.5]}
trialCommand: python3 train.py
trialCodeDirectory: .
trialConcurrency: 2
maxTrialNumber: 12
maxExperimentDuration: 1h
tuner:
  name: TPE
  classArgs: {optimize_mode: minimize}
trainingService:
  platform: local
