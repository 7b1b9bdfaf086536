# The paper's generator on a few hundred images: hours on one GPU with 8 GB or more.
extends: paper
data: growingsoy
replications: 5
arms: [real, matched_paste, synthetic_clip, fresh_paste]

photos:
  long_side_px: auto
  plant_px: 72

split:
  folds: true
  keep_groups: true
  min_boxes: 15

adapter:
  epochs: 10  # 0 uses the published adapter without fine-tuning
  crop: around  # the whole plant, framed as in an insertion site; `inside` truncates its box
  min_crop_px: 128  # upscaled at most 4 times to SD 1.5's 512 px; a class with few such crops keeps its largest

sites:
  sized_by: reference  # the paper sizes a site by its image's weeds, which may be absent or of other species
  smallest_px: 16
  largest_px: 1024
  most_cover: 0
  repaint: true

# The paper's sampler: SD 1.5's native 512 px, and a noise schedule that ends at sigma 0.029.
sampler:
  batch_size: 8

labels:
  min_plant_fraction: 0.03  # otherwise a box around scattered noise would be accepted as a plant

detector:
  start: yolo11s.pt
  imgsz: auto
  tile: 512
  tiles_per_epoch: 512
  flipud: 0.5
  batch: 16
  nbs: 16  # no gradient accumulation: a small data set would get too few optimizer steps
  optimizer: AdamW
  lr0: 0.001
  warmup_bias_lr: 0

quality:
  per_class: 100
  clip: ""  # saves 1.7 GB; MMD is then computed on the embeddings of the probe's encoder
