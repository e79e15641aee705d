# A grey DenseNet-121 for findings in chest X-rays: add --data labels.csv --group_column COLUMN,
# and for the usual start from ImageNet, --weights FILE --freeze_epochs 1.
# It has not been run in full, on any real study, and its recipe has not been tuned.
model: densenet121
in_channels: 1
image_size: 320
fit: pad
augmentation: gentle
flip: false  # the heart is on one side
optimizer: adamw
lr: 1e-4
weight_decay: 0.01
schedule: cosine
warmup_epochs: 0.5
clip_grad_norm: 1
ema: 0.999
n_epochs: 10
batch_size: 32
accumulation_steps: auto
