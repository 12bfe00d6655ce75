<annotation>
  <image>2008_000006</image>
  <visible_bounds xmin="64.66" ymin="1.3" width="58.51" height="59.64"/>
  <keypoints>
    <keypoint name="corner_8" visible="1" x="77.06" y="31.33"/>
    <keypoint name="corner_5" visible="1" x="105.98" y="42.74"/>
    <keypoint name="corner_7" visible="1" x="82.3" y="43.06"/>
    <keypoint name="corner_3" visible="1" x="109.42" y="19.83"/>
    <keypoint name="corner_0" visible="1" x="88.5" y="12.33"/>
    <keypoint name="corner_1" visible="1" x="93.5" y="20.47"/>
    <keypoint name="corner_6" visible="1" x="95.38" y="47.09"/>
  </keypoints>
</annotation>
