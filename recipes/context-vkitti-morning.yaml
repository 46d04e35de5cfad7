# The context-bias paper's pair VKC to VKM.
src: vkitti:weather=clone,split=all
tgt: vkitti:weather=morning,split=all
probe: {statistics: paper, cam_objects: 3000}
