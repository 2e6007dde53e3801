# A PyTorch job trains a small network on a quarter of a GPU, and prints the memory that it sees.
# This manifest has been admitted and placed on a simulated GPU. It has not run on a real one.
apiVersion: batch/v1
kind: Job
metadata:
  name: pytorch
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      containers:
      - name: train
        image: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
        command: [python, -c]
        args:
        - |
          import torch
          from torch import nn

          print(torch.cuda.get_device_name(), torch.cuda.mem_get_info()[1] >> 20, "MiB")
          model = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 1)).cuda()
          optimizer = torch.optim.Adam(model.parameters())
          for step in range(2001):
              inputs = torch.randn(4096, 64, device="cuda")
              loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
              optimizer.zero_grad()
              loss.backward()
              optimizer.step()
              if step % 500 == 0:
                  print(f"step {step}: loss {loss.item():.4f}")
        resources:
          requests: {cpu: "1", memory: 2Gi}
          limits:
            nvidia.com/gpu: 0.25
