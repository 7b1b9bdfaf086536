# The paper's experiment: days on a GPU. The comment on each value gives its source:
#   §n    that section of Deng & Lu (2025)
#   code  the authors' repository, IP-Adapter-for-Weed-Detection at 21b4fc6
#   ours  neither specifies it, or we deviate on purpose: see docs/method.md
data: 3seasonweeddet10  # §2.1
replications: 3  # §2.3
arms: [real, copy_paste_0.5, copy_paste_1.0, synthetic_clip, synthetic_bioclip]  # Table 1

photos:
  long_side_px: 1024  # §2.2; code: the long side

split:
  validation: 0.05  # §2.3
  test: 0.20  # §2.3
  keep_groups: false  # §2.3: a random split of single images
  min_boxes: 0  # §2.3

base:
  model: stable-diffusion-v1-5/stable-diffusion-v1-5  # code

encoders:
  clip:
    label: CLIP
    library: transformers
    model: h94/IP-Adapter/models/image_encoder  # §3.2: ViT-H/14; code: its second-to-last layer
    adapter: &published h94/IP-Adapter/models/ip-adapter-plus_sd15.safetensors  # code
    kb_per_crop: 658
  bioclip:
    label: BioCLIP
    library: open_clip
    model: imageomics/bioclip  # §3.2: ViT-B/16
    tokens: pooled  # code: one token of 512
    adapter: *published  # code: only the input projection is randomly initialized
    kb_per_crop: 1
  # Not in the paper. Comparing this with `bioclip` separates the effect of the token count from that of the encoder.
  bioclip-patches: {label: "BioCLIP, patches", library: open_clip, model: imageomics/bioclip, adapter: *published, kb_per_crop: 303}
  bioclip-2: {label: BioCLIP 2, library: open_clip, model: imageomics/bioclip-2, tokens: pooled, adapter: *published, kb_per_crop: 2}

adapter:
  epochs: 50  # §2.2
  batch_size: 8  # §2.2
  learning_rate: 1e-4  # §2.2
  optimiser: adamw  # code
  weight_decay: 0.01  # code
  schedule: constant  # code
  clip_gradients: false  # code
  dropout: 0.05  # code: conditioning dropout of the image, of the text, and of both
  crop: inside  # code: resize the short side to 512 px, then center-crop
  reference: itself  # code

sites:
  most_per_photo: 4  # §2.2
  sized_by: photo  # §2.2; ours: an image without weeds uses the median size of all weeds
  smallest_px: 64  # §2.2
  largest_px: 512  # §2.2
  padding_px: 10  # §2.2
  shrink: true  # ours: keeps the count near the 12,000 of §2.3, whatever the size of the plants
  most_cover: 1  # code: a crowded image gets one smaller site, with minimal occlusion

sampler:
  solver: dpmpp_sde  # code
  steps: 20  # §2.2
  guidance: 2.0  # §2.2
  adapter_weight: 0.8  # §2.2, as "strength"; code
  denoise: 1.0  # code
  mask_blur: 6.5  # code: the soft mask gates both the latents and the adapter's attention
  negative_prompt: blur, text, watermark, CGI, Unreal, Airbrushed, Digital  # code
  batch_size: 16  # ours: it does not affect the generated images

blend_over: square  # code

labels:
  hue: [30, 80]  # code
  least_area: 0.2  # code
  least_side_px: 30  # code
  trust_above: 0.25  # §2.2
  least_iou: 0.25  # code
  replace_below: 0.10  # §2.3

detector:
  start: yolo11l.pt  # §2.3; code: pretrained
  imgsz: 1024  # §2.3
  epochs: 48  # §2.3
  batch: 4  # §2.3
  nbs: 64  # §2.3: Ultralytics' default
  optimizer: SGD  # code
  lr0: 0.01  # code
  lrf: 0.01  # code
  warmup_epochs: 3  # code
  close_mosaic: 9  # code

quality:
  network: inception-2015-12-05  # §2.4: its last pooling layer
  input_px: 299
  per_class: 200  # code, for the t-SNE
  probe: clip  # ours
  clip: openai/clip-vit-large-patch14-336  # ours, for CMMD

compute:
  memory_gb: 12
  least_gpu_gb: 8
