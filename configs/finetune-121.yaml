# DenseNet-121 on your own class folders, from ImageNet weights: add --weights FILE --data DIR.
# The recipe is a starting point and has not been tuned.
depth: 121
growth_rate: 32
small_inputs: false
image_size: 224
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
n_epochs: 20
batch_size: 32
lr: 0.01
schedule: cosine
warmup_epochs: 1
