# A grey DenseNet-121 for findings in chest X-rays: add --data labels.csv, and for the usual start
# from ImageNet, --weights. The recipe is the one for fine-tuning. It has not been run on X-rays.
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
