# A greyscale DenseNet-121 for multi-label chest X-rays. Add --data labels.csv, and --weights to
# start from ImageNet. It uses the fine-tuning recipe, and has not been run on X-rays.
model: densenet121
in_channels: 1
image_size: 320
fit: pad
augmentation: gentle
flip: false  # the heart is on one side
optimizer: adamw
schedule: cosine
warmup_epochs: 0.5
n_epochs: 10
batch_size: 32
accumulation_steps: auto
