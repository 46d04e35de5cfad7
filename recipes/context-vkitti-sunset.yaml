# The context-bias paper's pair VKC to VKS.
src: vkitti:weather=clone,split=all
tgt: vkitti:weather=sunset,split=all
probe: {statistics: paper, cam_objects: 3000}
