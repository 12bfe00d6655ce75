<annotation>
  <image>2008_000010</image>
  <visible_bounds xmin="64.16" ymin="2.13" width="59.77" height="56.51"/>
  <keypoints>
    <keypoint name="corner_9" visible="1" x="79.54" y="27.78"/>
    <keypoint name="corner_7" visible="1" x="87.99" y="46.81"/>
    <keypoint name="corner_1" visible="1" x="89.75" y="19.69"/>
    <keypoint name="corner_8" visible="1" x="76.77" y="38.42"/>
    <keypoint name="corner_5" visible="1" x="110.44" y="36.51"/>
    <keypoint name="corner_3" visible="1" x="104.6" y="12.99"/>
    <keypoint name="corner_0" visible="1" x="80.18" y="13.76"/>
    <keypoint name="corner_6" visible="1" x="103.42" y="46.98"/>
    <keypoint name="corner_4" visible="1" x="108.09" y="25.43"/>
  </keypoints>
</annotation>
