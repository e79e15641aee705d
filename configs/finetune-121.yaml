# DenseNet-121 with ImageNet's image size and normalisation, even if the weights imply others. Add
# --weights and --data. It uses the fine-tuning recipe that --weights selects.
model: densenet121
image_size: 224
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
