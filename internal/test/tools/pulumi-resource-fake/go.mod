module github.com/pillion-iac/pillion/internal/test/tools/pulumi-resource-fake

go 1.26.8

require (
	github.com/pulumi/pulumi/sdk/v3 v3.277.0
	google.golang.org/grpc v1.85.0
	google.golang.org/protobuf v1.36.12
)

require (
	golang.org/x/net v0.62.0 // indirect
	golang.org/x/sys v0.50.0 // indirect
	golang.org/x/text v0.44.0 // indirect
	google.golang.org/genproto/googleapis/rpc v0.0.0-20260928230214-8a89bd6388cc // indirect
)
