# DenseNet-121 at ImageNet's size and normalisation, whatever the weights bring: add --weights and
# --data. The recipe is the one that --weights chooses.
model: densenet121
image_size: 224
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
