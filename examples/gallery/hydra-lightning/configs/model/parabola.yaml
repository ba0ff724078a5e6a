_target_: models.Parabola
width: 4
optimizer:
  _target_: torch.optim.Adam
  _partial_: true
  lr: 0.001
