# DenseNet-121 on your own class folders, from ImageNet weights: add --weights FILE --data DIR.
# The recipe is a starting point and has not been tuned.
model: densenet121
image_size: 224
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
n_epochs: 20
batch_size: 32
lr: 0.01
schedule: cosine
warmup_epochs: 1
