# Real images without a GPU, in one to two hours.
extends: demo
data: growingsoy
arms: [real, matched_paste, synthetic_dinov2, fresh_paste]
data_shares: []  # each data fraction would cost two more detectors per replication
rehearse: true
replications: 5

split:
  folds: true
  test: 0.2

photos:
  long_side_px: auto

# The bundled base model was pretrained on synthetic plants only, so it is first fine-tuned on the training crops.
base:
  unet: {epochs: 3, batch_size: 32, learning_rate: 2e-3, optimiser: muon, schedule: linear, tint_noise: 0.3}

adapter:
  epochs: 2
  most_crops: 720
  learning_rate: 5e-4
  noise_bias: 1.0

sites:
  repaint: true

sampler:
  steps: 12
  guidance: 5
  denoise: 0.75  # at a lower strength, a regenerated plant is too similar to its reference

labels:
  replace_below: 0  # keep the weeds that the detector misses: they are useful hard examples
  rejected: dropped  # so that the synthetic arm contains no pasted instance

detector:
  imgsz: auto
  tile: 256
  tiles_per_epoch: 576
  epochs: 12
  batch: 16
  nbs: 16
  optimizer: Muon
  lr0: 0.008
  close_mosaic: 2
  scale: 0.4
  turn: 0  # no rotation: crop rows and shadows have a direction
  freeze: 3

quality:
  per_class: 100
