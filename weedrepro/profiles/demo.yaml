# The whole pipeline in minutes, on the simulated data set. Settings that are not listed have the paper's values.
data: simulated
arms: [real, copy_paste_0.5, copy_paste_1.0, synthetic_dinov2, synthetic_resnet18, oversample, matched_paste, fresh_paste]
replications: 4
data_shares: [0.25]
rehearse: false  # the run is too short to need a smoke test
compute: {device: cpu}

photos:
  long_side_px: 256
  simulated: 360

split:
  test: 0.25  # so that the four replications test every image once

base:
  model: starter

encoders:
  dinov2:
    label: DINOv2
    library: transformers
    model: facebook/dinov2-small
    input_px: 84
    kb_per_crop: 28
    adapter: starter
  resnet18:
    label: ResNet-18
    library: timm
    model: timm/resnet18.a1_in1k
    input_px: 112
    kb_per_crop: 25
    adapter: starter

adapter:
  epochs: 5
  most_crops: 300
  plain_ground: true  # otherwise this small model spends its capacity on background texture
  batch_size: 16
  optimiser: muon
  learning_rate: 3e-3
  schedule: linear
  noise_bias: 1.4
  tint_noise: 0.3
  crop: around  # a small model cannot downscale a frame-filling plant to fit a circular mask
  reference: same_class  # conditioned on the target itself, a small model learns to copy its pose

sites:
  sized_by: reference  # the paper sizes a site by its image's weeds, which may be absent or of other species
  smallest_px: 16
  largest_px: 1024
  shrink: true

sampler:
  solver: dpmpp_2m_sde
  steps: 10
  guidance: 3
  adapter_weight: 1
  denoise: 0.7  # from pure noise, this small model generates the wrong species in one of five samples
  negative_prompt: ""  # the compact base model was trained on one prompt and the empty prompt only
  batch_size: 32
  keep_ground: true  # otherwise a detector could learn the smooth circle of generated soil as a shortcut

fast:
  solver: dpmpp_2m_sde  # on the compact base's cosine schedule, Karras sigmas spend most steps at very high noise

blend_over: mask  # the compact autoencoder blurs soil, so keep the real pixels in the patch's corners

labels:
  least_saturation: 40  # at this resolution, the erosion that removes gray noise is smaller than a pixel
  min_plant_fraction: 0.03  # otherwise a box around scattered noise would be accepted as a plant

detector:
  start: starter
  imgsz: 160
  tile: 160
  tiles_per_epoch: 240
  epochs: 5
  batch: 8
  nbs: 8
  optimizer: Muon
  lr0: 0.005
  lrf: 0.05
  warmup_epochs: 1
  warmup_bias_lr: 0
  close_mosaic: 1
  scale: 0.25
  flipud: 0.5
  turn: 0.5
  freeze: 5

quality:
  network: timm/inception_v3.tv_in1k
  input_px: 107
  probe: dinov2
  per_class: 30
