// Command pulumi-resource-fake is a Pulumi provider for tests and benchmarks.
// Its one resource, fake:index:Thing, exists nowhere but in the state.
//
//	value    any text, which is also an output
//	padding  the size in bytes of the output `filler`, to make a checkpoint large
//	command  a shell line that runs at creation; what it prints is the output `stdout`
package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"log"
	"math"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"strings"

	rpc "github.com/pulumi/pulumi/sdk/v3/proto/go"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/structpb"
)

const (
	version = "1.0.0"
	schema  = `{"name": "fake", "version": "` + version + `", "resources": {"fake:index:Thing": {
		"inputProperties": {"value": {"type": "string"}, "padding": {"type": "integer"}, "command": {"type": "string"}},
		"properties": {"value": {"type": "string"}, "filler": {"type": "string"}, "stdout": {"type": "string"}}}}}`
)

type provider struct {
	rpc.UnimplementedResourceProviderServer
}

func (provider) GetPluginInfo(context.Context, *emptypb.Empty) (*rpc.PluginInfo, error) {
	return &rpc.PluginInfo{Version: version}, nil
}

func (provider) GetSchema(context.Context, *rpc.GetSchemaRequest) (*rpc.GetSchemaResponse, error) {
	return &rpc.GetSchemaResponse{Schema: schema}, nil
}

func (provider) Configure(context.Context, *rpc.ConfigureRequest) (*rpc.ConfigureResponse, error) {
	return &rpc.ConfigureResponse{}, nil
}

func (provider) Check(_ context.Context, r *rpc.CheckRequest) (*rpc.CheckResponse, error) {
	return &rpc.CheckResponse{Inputs: r.News}, nil
}

// Diff leaves it to the engine to compare the inputs.
func (provider) Diff(context.Context, *rpc.DiffRequest) (*rpc.DiffResponse, error) {
	return &rpc.DiffResponse{}, nil
}

func (provider) Create(_ context.Context, r *rpc.CreateRequest) (*rpc.CreateResponse, error) {
	outputs, err := outputsOf(r.Properties)
	return &rpc.CreateResponse{Id: rand.Text(), Properties: outputs}, err
}

func (provider) Read(_ context.Context, r *rpc.ReadRequest) (*rpc.ReadResponse, error) {
	return &rpc.ReadResponse{Id: r.Id, Properties: r.Properties, Inputs: r.Inputs}, nil
}

func (provider) Update(_ context.Context, r *rpc.UpdateRequest) (*rpc.UpdateResponse, error) {
	outputs, err := outputsOf(r.News)
	return &rpc.UpdateResponse{Properties: outputs}, err
}

func (provider) Delete(context.Context, *rpc.DeleteRequest) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, nil
}

func (provider) Cancel(context.Context, *emptypb.Empty) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, nil
}

func outputsOf(inputs *structpb.Struct) (*structpb.Struct, error) {
	fields := inputs.GetFields()
	outputs := map[string]any{"value": fields["value"].GetStringValue()}
	if size := int(fields["padding"].GetNumberValue()); size > 0 {
		var filler strings.Builder
		for filler.Len() < size {
			filler.WriteString(strings.Repeat(rand.Text(), 8)) // compresses about as well as a real state
		}
		outputs["filler"] = filler.String()[:size]
	}
	if command := fields["command"].GetStringValue(); command != "" {
		stdout, err := exec.Command("/bin/sh", "-c", command).Output()
		if err != nil {
			return nil, fmt.Errorf("command: %w", err)
		}
		outputs["stdout"] = string(stdout)
	}
	return structpb.NewStruct(outputs)
}

func main() {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer(grpc.MaxRecvMsgSize(math.MaxInt32))
	rpc.RegisterResourceProviderServer(server, provider{})
	interrupted := make(chan os.Signal, 1)
	signal.Notify(interrupted, os.Interrupt)
	go func() {
		<-interrupted
		server.GracefulStop()
	}()
	fmt.Println(listener.Addr().(*net.TCPAddr).Port)
	if err := server.Serve(listener); err != nil {
		log.Fatal(err)
	}
}
