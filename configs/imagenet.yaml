# DenseNet-121 on ImageNet with the paper's recipe: add --data DIR, with train/ and val/ in it.
# It has not been run in full. The learning rate drops at 50% and 75% of the epochs, whereas the
# paper's drops after epochs 30 and 60.
model: densenet121
image_size: 224
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
valid_size: 0
n_epochs: 90
batch_size: 256
accumulation_steps: auto
lr: 0.1
fit: crop
augmentation: standard
