apiVersion: v2
name: baton
description: Disaggregated LLM serving, as a KubeRay RayService
type: application
version: 0.2.0
appVersion: "0.2.0"
